"""Logs a client in to the first of an upstream's hosts that answers and is of the wanted kind."""

import asyncio
from dataclasses import dataclass, field

from pgguard.policy.decide.own_path import OWN_PATH_QUERY, own_path
from pgguard.proxy.authentication import Authenticator, turned_away
from pgguard.proxy.channel import Channel, Disconnected
from pgguard.proxy.host import Host, Unreachable
from pgguard.proxy.startup import Rejected, StartupRequest, reject
from pgguard.proxy.upstream import ServerKind, Upstream
from pgguard.wire import frontend, tags, values
from pgguard.wire.errors import Error
from pgguard.wire.frames import HEADER_BYTES, ProtocolError, frame

MAX_LOGIN_MESSAGES = 1000
MAX_FAULT_LENGTH = 200
CANNOT_CONNECT_NOW = "57P03"
_NO_HBA_ENTRY = "28000"
_READ_ONLY = b"default_transaction_read_only"
_ROLE_QUERY = (
    "SELECT pg_catalog.pg_is_in_recovery(), pg_catalog.current_setting('transaction_read_only')"
)


@dataclass
class ServerConnection:
    """What a server said once it had admitted the client."""

    host: Host
    server: Channel
    messages: bytes = b""  # for the client, up to but without ReadyForQuery
    parameters: dict[bytes, bytes] = field(default_factory=dict)
    cancel_key: bytes = b""


class ServerLogin:
    def __init__(
        self, client: Channel, startup: StartupRequest, authenticator: Authenticator
    ) -> None:
        self._client = client
        self._startup = startup
        self._authenticator = authenticator
        self._host: Host | None = None
        self._server: Channel | None = None
        self._has_begun = False  # a server has answered, so the protocol's version is settled

    async def run(self, upstream: Upstream) -> ServerConnection:
        """Raises Rejected."""
        try:
            return await self._choose(upstream)
        except BaseException as error:
            self._hang_up()
            if isinstance(error, Disconnected) and error.channel is not self._client:
                raise _unreachable(f"{self._host}: {error}") from None
            raise

    async def _choose(self, upstream: Upstream) -> ServerConnection:
        who = self._startup.user, self._startup.database
        others = list(upstream.candidates(who))
        causes: list[str] = []
        refusal: Rejected | None = None
        while others:
            host = self._host = others.pop(0)
            try:
                server, message = await self._start(host, not others)
            except (Unreachable, Disconnected) as error:
                if isinstance(error, Unreachable):  # what one client sent may have caused the other
                    host.found_down(str(error))
                causes.append(f"{host}: {error}")
                continue
            if message[:1] == b"E" and Error.parse(message).sqlstate == CANNOT_CONNECT_NOW:
                refusal = turned_away(message)
                host.found_down(fault_in(refusal.error))
                causes.append(f"{host}: {host.fault}")
                continue
            connection = await self._log_in(ServerConnection(host, server), message)
            role = await self._role(upstream, connection)
            if role is None or upstream.suits(role) or self._settles(upstream, others):
                connection.messages = self._authenticator.unsent + connection.messages
                return connection
            self._hang_up(frontend.Terminate.build())
            causes.append(f"{host} is {role}")
            refusal = _wrong_kind(upstream, causes, "")
            if others and not self._authenticator.can_repeat():
                advice = f" Connect again, and pgguard will try {others[0]}."
                raise _wrong_kind(upstream, causes, advice)
            if upstream.target == "prefer-standby":
                others.append(host)  # to come back to, if no other is a standby
        if refusal is not None and refusal.reason == "no_suitable_host":
            raise _wrong_kind(upstream, causes, "")
        raise refusal or _unreachable("; ".join(causes))

    def _settles(self, upstream: Upstream, others: list[Host]) -> bool:
        """Whether to stay with a primary although a standby is preferred."""
        if upstream.target != "prefer-standby":
            return False
        has_hope = any(not host.fault and host.standby is not False for host in others)
        return not (has_hope and self._authenticator.can_repeat())

    async def _start(self, host: Host, is_last: bool) -> tuple[Channel, bytes]:
        """Like libpq, try the other kind of connection if pg_hba.conf rejects the first."""
        refusal = b""
        tried: list[bool] = []
        for with_tls in host.tls_attempts:
            if with_tls in tried:
                break
            self._hang_up()
            self._server = server = await host.connect(with_tls)
            tried.append(server.tls is not None)
            await server.write(self._startup.packet.build())
            message = await (server.read_message() if is_last else _read_soon(host, server))
            offer = b""
            if message[:1] == b"v":  # an older protocol is offered before pg_hba.conf is read
                offer, message = message, await server.read_message()
            if message[:1] != b"E" and not self._has_begun:
                self._has_begun = True
                self._authenticator.unsent = offer
            if message[:1] != b"E" or Error.parse(message).sqlstate != _NO_HBA_ENTRY:
                return server, message
            refusal = refusal or message
        raise turned_away(refusal)

    async def _log_in(self, connection: ServerConnection, message: bytes) -> ServerConnection:
        server = connection.server
        for _ in range(MAX_LOGIN_MESSAGES):
            tag = message[:1]
            if tag == b"Z":
                return connection
            if tag == b"E":
                # Without AuthenticationOk, libpq would take it for a failed login and try again.
                await self._client.write(self._authenticator.unsent + connection.messages)
                raise turned_away(message)
            if tag == b"R":
                connection.messages += await self._authenticator.answer(
                    connection.host, server, message
                )
            else:
                _note(connection, tag, message)
            message = server.take_message() or await server.read_message()
        raise ProtocolError("the login did not end")

    async def _role(self, upstream: Upstream, connection: ServerConnection) -> ServerKind | None:
        """None where any will do."""
        standby = connection.parameters.get(b"in_hot_standby")
        if upstream.target == "any":
            connection.host.found_up(None if standby is None else standby == b"on")
            return None
        read_only = connection.parameters.get(_READ_ONLY)
        if standby is None or read_only is None:
            role = await _ask_role(connection.server)
        else:
            role = ServerKind(standby == b"on", b"on" in (standby, read_only))
        startup = self._startup
        asked = b" ".join([*startup.packet.parameters, *startup.packet.parameters.values()])
        is_own_choice = _READ_ONLY in asked.lower().replace(b"-", b"_")
        upstream.learn(
            connection.host, None if is_own_choice else (startup.user, startup.database), role
        )
        return role

    def _hang_up(self, last_words: bytes = b"") -> None:
        if self._server is not None:
            self._server.close(last_words)
            self._server = None


def fault_in(error: Error) -> str:
    """Only for 57P03, which comes before any client's text could have entered the message."""
    return error.message.decode(errors="replace")[:MAX_FAULT_LENGTH]


async def _read_soon(host: Host, server: Channel) -> bytes:
    """The kernel accepts connections for a server that hangs."""
    try:
        async with asyncio.timeout(host.patience):
            return await server.read_message()
    except TimeoutError:
        raise host.silence() from None


def _note(connection: ServerConnection, tag: bytes, message: bytes) -> None:
    if tag == b"S":
        # A login has some fifteen of these, for which construct would cost a fifth of it.
        fields = message[HEADER_BYTES:].split(b"\0")
        if len(fields) != 3 or fields[2]:
            raise ProtocolError("a ParameterStatus message is malformed")
        connection.parameters[fields[0]] = fields[1]
    elif tag == b"K":
        connection.cancel_key = message[HEADER_BYTES:]
    elif tag != b"N":
        raise ProtocolError("the server does not speak the Postgres protocol")
    connection.messages += message


async def _ask_role(server: Channel) -> ServerKind:
    """As libpq does behind a pooler that does not report it."""
    row = await _ask(server, _ROLE_QUERY)
    if len(row) != 2:
        raise ProtocolError("the server did not say whether it is a standby")
    return ServerKind(row[0] == b"t", row[1] == b"on")


async def ask_own_path(connection: ServerConnection) -> list[str]:
    """The schemas in which this login would look names up without pgguard. Raises Rejected."""
    return own_path(await ask(connection, OWN_PATH_QUERY))


async def ask(connection: ServerConnection, query: str) -> list[bytes | None]:
    """The values of all its rows. Raises Rejected."""
    try:
        return await _ask(connection.server, query)
    except Disconnected as error:
        raise _unreachable(f"{connection.host}: {error}") from None


async def _ask(server: Channel, query: str) -> list[bytes | None]:
    """The values of all its rows."""
    await server.write(frame(tags.QUERY, query.encode() + b"\0"))
    found: list[bytes | None] = []
    for _ in range(MAX_LOGIN_MESSAGES):
        message = await server.read_message()
        if message[:1] == b"Z":
            return found
        if message[:1] == b"E":
            raise turned_away(message)
        if message[:1] == b"D":
            found += values.unpack(message, HEADER_BYTES)
    raise ProtocolError("the answer to a query at login did not end")


def _unreachable(causes: str) -> Rejected:
    return reject("upstream_unreachable", "08006", f"cannot reach Postgres at {causes}")


def _wrong_kind(upstream: Upstream, causes: list[str], advice: str) -> Rejected:
    text = f"target_session_attrs is {upstream.target}, but {'; '.join(causes)}.{advice}"
    return reject("no_suitable_host", CANNOT_CONNECT_NOW, text)
