"""Answers the server's requests for credentials: by asking the client, or from the passfile."""

import asyncio
import hashlib
import ssl
from functools import partial

from scramp import ScramException

from pgguard.proxy import scram
from pgguard.proxy.channel import Channel
from pgguard.proxy.host import Host
from pgguard.proxy.login_queue import LoginSlot
from pgguard.proxy.passfile import Passfile
from pgguard.proxy.startup import Rejected, reject
from pgguard.wire import backend, frontend
from pgguard.wire.errors import Error
from pgguard.wire.frames import HEADER_BYTES, ProtocolError

_DATA_AT = HEADER_BYTES + 4


class RelayedAuthenticator:
    """One client's side of a login, with one server after another."""

    def __init__(self, client: Channel, slot: LoginSlot, is_local: bool, needs_password: bool):
        self.unsent = b""  # what the client is to get ahead of the next message
        self._client = client
        self._slot = slot
        self._is_private = is_local or client.tls is not None
        self._needs_password = needs_password
        self._password: bytes | None = None
        self._has_run_sasl = False
        self._has_run_gss = False

    def can_repeat(self) -> bool:
        """Drivers run SASL only once, so a second server's takes the password itself."""
        return not self._has_run_gss and (self._is_private or not self._has_run_sasl)

    async def answer(self, host: Host, server: Channel, request: bytes) -> bytes:
        """Returns AuthenticationOk, which the caller passes on if it keeps this server."""
        method = _method_of(request)
        if method in (backend.AUTHENTICATION_OK, backend.AUTHENTICATION_SASL_FINAL):
            if self._needs_password:
                raise reject(
                    "passwordless",
                    "28000",
                    "Postgres would admit this login with no password, because it sees the "
                    "proxy's address and not the client's. Require a password in pg_hba.conf, "
                    "or start pgguard with --allow-passwordless-clients.",
                )
            if method == backend.AUTHENTICATION_OK:
                return request
            self.unsent += request
            return b""
        self._needs_password = False
        if method == backend.AUTHENTICATION_SASL:
            await self._start_sasl(server, request)
        elif method == backend.AUTHENTICATION_GSS_CONTINUE:
            await self._continue_gss(server, request)
        else:
            self._has_run_gss |= method in (backend.AUTHENTICATION_GSS, backend.AUTHENTICATION_SSPI)
            await server.write(await self._ask(request))
        return b""

    async def _start_sasl(self, server: Channel, request: bytes) -> None:
        mechanisms = request[_DATA_AT:].split(b"\0")
        tls = server.tls if scram.BOUND in mechanisms else None
        is_repeat = self._has_run_sasl and scram.PLAIN in mechanisms
        self._has_run_sasl = True
        # SCRAM cannot be relayed between two TLS sessions: it is built to detect just that.
        if is_repeat or (tls is not None and self._client.tls is not None):
            await _run_scram(server, tls, await self._ask_password(), is_own=False)
            return
        if scram.BOUND in mechanisms:
            # The client could not bind to the server's TLS session, and would reject the offer.
            offer = b"\0".join(name for name in mechanisms if name != scram.BOUND)
            request = backend.Authentication.build(method=backend.AUTHENTICATION_SASL, data=offer)
        await server.write(await self._ask(request))

    async def _continue_gss(self, server: Channel, request: bytes) -> None:
        """Nothing marks the last token, to which the client has no answer."""
        await self._tell(request)
        if await server.speaks_before(self._client):
            self._slot.heard_client()
        else:
            await server.write(await self._hear())

    async def _ask(self, request: bytes) -> bytes:
        await self._tell(request)
        return await self._hear()

    async def _tell(self, request: bytes) -> None:
        self._slot.await_client()
        unsent, self.unsent = self.unsent, b""
        await self._client.write(unsent + request)

    async def _hear(self) -> bytes:
        answer = await self._client.read_message()
        self._slot.heard_client()
        if answer[:1] != b"p":
            raise ProtocolError("a password was expected")
        return answer

    async def _ask_password(self) -> bytes:
        if self._password is None:
            ask = backend.Authentication.build(method=backend.AUTHENTICATION_CLEARTEXT, data=b"")
            self._password = bytes(frontend.Password.parse(await self._ask(ask)).password)
        return self._password


class PassfileAuthenticator:
    """For a client that pgguard has already identified, and that never sees the password."""

    def __init__(self, passfile: Passfile, database: str, user: str) -> None:
        self.unsent = b""
        self._passfile = passfile
        self._database = database
        self._user = user

    def can_repeat(self) -> bool:
        return True

    async def answer(self, host: Host, server: Channel, request: bytes) -> bytes:
        method = _method_of(request)
        if method == backend.AUTHENTICATION_OK:
            return request
        password = self._passfile.password(host.name, host.port, self._database, self._user)
        if password is None:
            line = f"{host.name}:{host.port}:{self._database}:{self._user}"
            raise own_login_failed(f"no line of the passfile matches {line}")
        if method == backend.AUTHENTICATION_SASL:
            can_bind = scram.BOUND in request[_DATA_AT:].split(b"\0")
            await _run_scram(server, server.tls if can_bind else None, password, is_own=True)
            return b""
        if method == backend.AUTHENTICATION_MD5:
            stored = hashlib.md5(password + self._user.encode()).hexdigest().encode()
            password = b"md5" + hashlib.md5(stored + request[_DATA_AT:]).hexdigest().encode()
        elif method != backend.AUTHENTICATION_CLEARTEXT:
            raise own_login_failed(f"{host} asks for another credential than a password")
        await server.write(frontend.Password.build(password=password))
        return b""


Authenticator = RelayedAuthenticator | PassfileAuthenticator


def own_login_failed(cause: str) -> Rejected:
    text = "the token is good, but pgguard could not log in to Postgres with its --passfile"
    return reject("upstream_login_failed", "28000", f"{text}; its log says why", cause)


def _method_of(request: bytes) -> int:
    if len(request) < _DATA_AT:
        raise ProtocolError("an Authentication message is malformed")
    return int.from_bytes(request[HEADER_BYTES:_DATA_AT])


async def _run_scram(
    server: Channel, tls: ssl.SSLSocket | None, password: bytes, *, is_own: bool
) -> None:
    try:
        start = partial(scram.client, password, tls)
        # A client's password may be long enough, and a certificate is slow enough, to stall others.
        exchange = start() if is_own and tls is None else await asyncio.to_thread(start)
        first = exchange.get_client_first().encode()
        await server.write(
            frontend.SaslInitialResponse.build(
                mechanism=exchange.mechanism_name.encode(), length=len(first), data=first
            )
        )
        exchange.set_server_first(await _read(server, backend.AUTHENTICATION_SASL_CONTINUE))
        proof = await asyncio.to_thread(scram.proof, exchange, is_own)
        await server.write(frontend.SaslResponse.build(data=proof))
        exchange.set_server_final(await _read(server, backend.AUTHENTICATION_SASL_FINAL))
    except (ScramException, UnicodeError):
        raise reject(
            "authentication_failed",
            "28P01",
            "SCRAM with the server failed: its certificate cannot be used for channel "
            "binding, or it did not prove that it knows the password",
        ) from None


async def _read(server: Channel, method: int) -> str:
    message = await server.read_message()
    if message[:1] == b"E":
        raise turned_away(message)
    request = backend.Authentication.parse(message)
    if request.method != method:
        raise ProtocolError("the server left SCRAM unfinished")
    return str(request.data.decode())


def turned_away(message: bytes) -> Rejected:
    error = Error.parse(message)
    reason = "authentication_failed" if error.sqlstate.startswith("28") else "refused_by_server"
    return Rejected(reason, error)
