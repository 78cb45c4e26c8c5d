"""Logs a client in to the server with the client's own credentials. pgguard keeps none."""

import asyncio
import ssl
from dataclasses import dataclass, field

from scramp import ScramClient, ScramException
from scramp.utils import saslprep

from pgguard.proxy.channel import Channel
from pgguard.proxy.gate import Ticket
from pgguard.proxy.greeting import Rejected, reject
from pgguard.proxy.upstream import Upstream
from pgguard.wire import backend, frontend
from pgguard.wire.errors import Error
from pgguard.wire.frames import ProtocolError
from pgguard.wire.startup import Startup

MAX_LOGIN_MESSAGES = 1000
_BOUND_SCRAM = b"SCRAM-SHA-256-PLUS"
_NEEDS_NO_ANSWER = (backend.AUTHENTICATION_OK, backend.AUTHENTICATION_SASL_FINAL)
_NO_HBA_ENTRY = "28000"


@dataclass
class Welcome:
    """What the server said once it had admitted the client."""

    messages: bytes = b""  # for the client, up to but without ReadyForQuery
    parameters: dict[bytes, bytes] = field(default_factory=dict)
    cancel_key: bytes = b""


class LoginExchange:
    def __init__(self, client: Channel, ticket: Ticket, needs_password: bool) -> None:
        self.server: Channel | None = None
        self._client = client
        self._ticket = ticket
        self._needs_password = needs_password
        self._welcome = Welcome()

    async def run(self, upstream: Upstream, startup: Startup) -> Welcome:
        server, message = await self._start(upstream, startup)
        welcome = self._welcome
        for _ in range(MAX_LOGIN_MESSAGES):
            tag = message[:1]
            if tag == b"Z":
                return welcome
            if tag == b"E":
                # Without AuthenticationOk, libpq would take it for a failed login and try again.
                await self._client.write(welcome.messages)
                raise _turned_away(message)
            if tag == b"R":
                await self._authenticate(server, message)
            else:
                self._note(tag, message)
            message = await server.read_message()
        raise ProtocolError("the login did not end")

    async def _start(self, upstream: Upstream, startup: Startup) -> tuple[Channel, bytes]:
        """Like libpq, try the other kind of connection if pg_hba.conf rejects the first."""
        refusal = b""
        tried: list[bool] = []
        for with_tls in upstream.tls_attempts:
            if with_tls in tried:
                break
            if self.server is not None:
                self.server.close()
            self.server = server = await upstream.connect(with_tls)
            tried.append(server.tls is not None)
            await server.write(startup.build())
            message = await server.read_message()
            self._welcome.messages = b""
            if message[:1] == b"v":  # an older protocol is offered before pg_hba.conf is read
                self._welcome.messages = message
                message = await server.read_message()
            if message[:1] != b"E" or Error.parse(message).sqlstate != _NO_HBA_ENTRY:
                return server, message
            refusal = refusal or message
        raise _turned_away(refusal)

    def _note(self, tag: bytes, message: bytes) -> None:
        welcome = self._welcome
        if tag == b"S":
            status = backend.ParameterStatus.parse(message)
            welcome.parameters[status.name] = status.value
        elif tag == b"K":
            welcome.cancel_key = backend.BackendKeyData.parse(message).key
        elif tag != b"N":
            raise ProtocolError("the server does not speak the Postgres protocol")
        welcome.messages += message

    async def _authenticate(self, server: Channel, message: bytes) -> None:
        request = backend.Authentication.parse(message)
        if request.method in _NEEDS_NO_ANSWER:
            if self._needs_password:
                raise reject(
                    "passwordless",
                    "28000",
                    "Postgres would admit this login with no password, because it sees the "
                    "proxy's address and not the client's. Require a password in pg_hba.conf, "
                    "or start pgguard with --allow-passwordless-clients.",
                )
            self._welcome.messages += message
            return
        self._needs_password = False
        mechanisms = request.data.split(b"\0")
        if request.method == backend.AUTHENTICATION_SASL and _BOUND_SCRAM in mechanisms:
            if self._client.tls is not None and server.tls is not None:
                await self._run_scram(server, server.tls)
                return
            # The client could not bind to the server's TLS session, and would reject the offer.
            offer = b"\0".join(name for name in mechanisms if name != _BOUND_SCRAM)
            message = backend.Authentication.build(method=request.method, data=offer)
        await server.write(await self._ask_client(message))

    async def _ask_client(self, request: bytes) -> bytes:
        with self._ticket.awaiting_client():
            await self._client.write(self._welcome.messages + request)
            self._welcome.messages = b""
            answer = await self._client.read_message()
        if answer[:1] != b"p":
            raise ProtocolError("a password was expected")
        return answer

    async def _run_scram(self, server: Channel, tls: ssl.SSLSocket) -> None:
        """SCRAM cannot be relayed between two TLS sessions: it is built to detect just that."""
        ask = backend.Authentication.build(method=backend.AUTHENTICATION_CLEARTEXT, data=b"")
        password = frontend.Password.parse(await self._ask_client(ask)).password
        try:
            binding = ("tls-server-end-point", tls)
            scram = ScramClient([_BOUND_SCRAM.decode()], "user", "", binding)
            scram.password = _normalise(password)
            first = scram.get_client_first().encode()
            await server.write(
                frontend.SaslInitialResponse.build(
                    mechanism=_BOUND_SCRAM, length=len(first), data=first
                )
            )
            challenge = await _read_sasl(server, backend.AUTHENTICATION_SASL_CONTINUE)
            await asyncio.to_thread(scram.set_server_first, challenge)
            proof = await asyncio.to_thread(scram.get_client_final)
            await server.write(frontend.SaslResponse.build(data=proof.encode()))
            scram.set_server_final(await _read_sasl(server, backend.AUTHENTICATION_SASL_FINAL))
        except (ScramException, UnicodeError):
            raise reject(
                "authentication_failed",
                "28P01",
                "SCRAM with the server failed: its certificate cannot be used for channel "
                "binding, or it did not prove that it knows the password",
            ) from None


def _normalise(password: bytes) -> bytes:
    """Postgres uses a password that SASLprep rejects as it is, where scramp would refuse it."""
    try:
        return str(saslprep(password.decode())).encode() or password
    except (ScramException, UnicodeError):
        return password


async def _read_sasl(server: Channel, method: int) -> str:
    message = await server.read_message()
    if message[:1] == b"E":
        raise _turned_away(message)
    request = backend.Authentication.parse(message)
    if request.method != method:
        raise ProtocolError("the server left SCRAM unfinished")
    return str(request.data.decode())


def _turned_away(message: bytes) -> Rejected:
    error = Error.parse(message)
    reason = "authentication_failed" if error.sqlstate.startswith("28") else "refused_by_server"
    return Rejected(reason, error)
