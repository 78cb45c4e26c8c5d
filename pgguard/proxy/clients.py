"""Takes each new connection from its first byte to a running session."""

import asyncio
import ipaddress
import secrets
import socket
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import lru_cache, partial
from weakref import WeakSet

import structlog

from pgguard.policy.decide.rules import Rules
from pgguard.policy.file.model import Profile
from pgguard.proxy import clock
from pgguard.proxy.authentication import (
    PassfileAuthenticator,
    RelayedAuthenticator,
    own_login_failed,
)
from pgguard.proxy.cancels import Cancels
from pgguard.proxy.channel import Channel, Disconnected
from pgguard.proxy.login_queue import LoginQueue, LoginSlot
from pgguard.proxy.masking import require_masked
from pgguard.proxy.message_memory import MessageMemory
from pgguard.proxy.own_login import LOOPBACK, OwnLogin
from pgguard.proxy.parser_pool import ParserPool
from pgguard.proxy.relay import Relay, RelayCallbacks
from pgguard.proxy.server_login import ServerConnection, ServerLogin, ask, ask_own_path
from pgguard.proxy.settings import Settings
from pgguard.proxy.startup import (
    Rejected,
    StartupRequest,
    parse_startup,
    read_first_packet,
    reject,
    require_pinned_path,
    require_unpinned,
)
from pgguard.proxy.token_login import Bearer, TokenLogins
from pgguard.proxy.upstream import Upstream
from pgguard.proxy.upstreams import Upstreams
from pgguard.session.machine import Session
from pgguard.session.record.events import Login
from pgguard.session.services import Services
from pgguard.session.state.masks import enforced_masks
from pgguard.session.transaction.principal import HAS_PAUSES_QUERY
from pgguard.sql.facts import Dialect, Script
from pgguard.telemetry.observer import Telemetry
from pgguard.wire.frames import ProtocolError
from pgguard.wire.startup import Cancel, Startup

# A client that has only just connected is about to send something, and would take 57P01 as a fault.
YOUNG_SECONDS = 1.0
DRAIN_LOGIN_SECONDS = 5.0  # so that a silent connection does not use up the whole grace

log = structlog.get_logger()


class Clients:
    def __init__(
        self,
        settings: Settings,
        services: Services,
        telemetry: Telemetry,
        upstreams: Upstreams,
        tokens: TokenLogins,
    ) -> None:
        self.tls = settings.load_certificate()
        self.relays: set[Relay] = set()
        self.tasks: set[asyncio.Task[None]] = set()  # logins, cancels and analyses
        self.parsers = ParserPool()
        self._settings = settings
        self._services = services
        self._telemetry = telemetry
        self._upstreams = upstreams
        self._tokens = tokens
        self._bearer_of: dict[Relay, Bearer] = {}
        self._expiries: dict[Relay, asyncio.TimerHandle] = {}
        self._cancels = Cancels(upstreams)
        self._by_cancel_key: dict[bytes, Relay] = {}
        self._upstream_of: dict[Relay, Upstream] = {}
        self._login_queue = LoginQueue()
        self._memory = MessageMemory()
        self._draining = False
        # A closed session's socket stays open while the last of its replies go out.
        self._client_sockets: WeakSet[socket.socket] = WeakSet()

    def on_client(self, sock: socket.socket, address: str) -> None:
        self._spawn(self._receive(Channel(sock), address))

    def on_own_client(self, sock: socket.socket, own: OwnLogin) -> None:
        self._spawn(self._receive(Channel(sock), LOOPBACK, own))

    def drain(self) -> None:
        self._draining = True
        self._login_queue.close_in(DRAIN_LOGIN_SECONDS)
        for relay in self.relays:
            _drain_when_grown(relay)

    def policy_changed(self) -> None:
        for relay in list(self.relays):
            relay.policy_changed()
            if rules := self._services.rules_for(relay.session.vitals.login):
                self._follow_upstream(relay, rules.name)
                self._follow_identity(relay, rules.profile)

    def _follow_identity(self, relay: Relay, profile: Profile) -> None:
        login = relay.session.vitals.login
        with suppress(Rejected):
            if (
                self._tokens.principal(profile, login.user, self._bearer_of.get(relay))
                == login.principal
            ):
                return
        relay.dismiss("identity changed", "the policy has changed who this login is taken to be")

    def _follow_upstream(self, relay: Relay, profile: str) -> None:
        if self._upstream_of.get(relay) not in (None, self._upstreams.of(profile)):
            relay.move()

    def is_empty(self) -> bool:
        if self.relays or self.tasks:
            return False
        return all(sock.fileno() < 0 for sock in self._client_sockets)

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        return task

    async def _receive(self, client: Channel, address: str, own: OwnLogin | None = None) -> None:
        login = None
        try:
            async with self._login_queue.login(self._settings.login_timeout) as slot:
                packet = await read_first_packet(client, self.tls)
                if isinstance(packet, Startup):
                    startup = parse_startup(packet) if own else self._parse_startup(client, packet)
                    login = _login_of(startup, address)
                    await self._log_in(client, startup, login, slot, own)
                    return
                if relay := self._by_cancel_key.get(packet.key):
                    relay.cancel()  # which also stops what the session is still holding
                else:
                    await self._login_queue.await_turn(slot)
                    await self._cancels.sender(packet)
            client.close()
        except asyncio.CancelledError:
            client.close(reject("", "57P01", "the proxy is shutting down").error.build())
            raise
        except Exception as error:
            rejection = self._explain(error, client)
            if rejection is not None:
                self._telemetry.connection_rejected(
                    rejection.reason, address, login, rejection.cause
                )
            client.close(b"" if rejection is None else rejection.error.build())

    def _explain(self, error: Exception, client: Channel) -> Rejected | None:
        if isinstance(error, Rejected):
            return error
        if isinstance(error, Disconnected) and error.channel is client:
            return None  # a port check, or psql on its way to ask for the password
        if isinstance(error, ProtocolError):
            return reject("protocol_error", "08P01", f"protocol error: {error}")
        if isinstance(error, TimeoutError):
            text = "the login to Postgres was not completed in time"
            return reject("login_timeout", "08P01", text)
        log.error("session_crashed", exc_info=error)
        return reject("internal_error", "XX000", "an internal error closed this connection")

    def _parse_startup(self, client: Channel, startup: Startup) -> StartupRequest:
        needs_tls = self.tls is not None and not self._settings.allow_plaintext_clients
        if needs_tls and client.tls is None:
            raise reject("plaintext", "28000", "this proxy requires TLS; use sslmode=require")
        return parse_startup(startup)

    async def _log_in(
        self,
        client: Channel,
        startup: StartupRequest,
        login: Login,
        slot: LoginSlot,
        own: OwnLogin | None,
    ) -> None:
        # Both answers are needed before the server is troubled, and can change during its login.
        rules, generation = self._rules_for(login), self._services.generation
        self._check_max_sessions()
        upstream = self._upstreams.of(rules.name)
        is_local, bearer = _is_loopback(login.address), None
        require_unpinned(startup, rules.profile.settings or ())
        if own is not None:
            await own.authenticate(client, startup)
            login.note_own()
            await self._login_queue.await_turn(slot)
            connection = await self._log_in_from_passfile(client, startup, upstream)
        elif rules.profile.issuer is None:
            needs_password = not self._settings.allow_passwordless_clients and not is_local
            await self._login_queue.await_turn(slot)
            relayed = RelayedAuthenticator(client, slot, is_local, needs_password)
            connection = await ServerLogin(client, startup, relayed).run(upstream)
        else:
            bearer = await self._tokens.authenticate(client, rules.profile.issuer, is_local)
            self._tokens.principal(self._rules_for(login).profile, login.user, bearer)
            await self._login_queue.await_turn(slot)
            connection = await self._log_in_from_passfile(client, startup, upstream)
        try:
            has_pauses = bearer is not None and await ask(connection, HAS_PAUSES_QUERY) == [b"t"]
            if generation != self._services.generation:
                rules = self._rules_for(login)
            own_path: list[str] = []
            # A path in the DSN is the login's own, and must equal the pin.
            if rules.enforcing and rules.profile.search_path and startup.search_path is None:
                own_path = await ask_own_path(connection)
                rules = self._rules_for(login)
            checked: tuple[str, ...] = ()
            while (mask := enforced_masks(rules)) not in ((), checked):
                await require_masked(connection, mask)
                checked, rules = mask, self._rules_for(login)
            self._check_max_sessions()
            if rules.enforcing and rules.profile.search_path:
                require_pinned_path(startup, rules.profile.search_path, own_path)
            if own is not None:
                principal = own.principal(rules.profile)
            else:
                principal = self._tokens.principal(rules.profile, login.user, bearer)
            login.take_principal(principal, has_pauses)
        except BaseException:
            connection.server.close()
            raise
        login.take_cancel_key(connection.cancel_key)
        session = Session(
            self._services, login, rules, connection.parameters, startup.key, clock.now()
        )
        self._open(session, client, connection, upstream, bearer)

    async def _log_in_from_passfile(
        self, client: Channel, startup: StartupRequest, upstream: Upstream
    ) -> ServerConnection:
        own = PassfileAuthenticator(self._tokens.passfile, startup.database, startup.user)
        try:
            return await ServerLogin(client, startup, own).run(upstream)
        except Rejected as rejection:
            # "password authentication failed" would send the client after another token.
            if rejection.error.sqlstate != "28P01":
                raise
            raise own_login_failed(rejection.error.message.decode(errors="replace")) from None

    def _rules_for(self, login: Login) -> Rules:
        rules = self._services.rules_for(login)
        if rules is None:
            text = f'no profile matches user "{login.user}" and database "{login.database}"'
            raise reject("no_profile", "28000", text)
        return rules

    def _check_max_sessions(self) -> None:
        if len(self.relays) >= self._settings.max_sessions:
            text = f"too many sessions: the limit is {self._settings.max_sessions} (--max-sessions)"
            raise reject("too_many_sessions", "53300", text)

    def _open(
        self,
        session: Session,
        client: Channel,
        connection: ServerConnection,
        upstream: Upstream,
        bearer: Bearer | None,
    ) -> None:
        server = connection.server
        self._cancels.issued(connection.cancel_key, connection.host, server.route)
        callbacks = RelayCallbacks(
            self._start_analysis,
            partial(self._start_cancel, Cancel(connection.cancel_key)),
            partial(self._on_closed, connection.cancel_key),
        )
        relay = Relay(
            asyncio.get_running_loop(),
            session,
            client.release(),
            server.release(),
            callbacks,
            self._memory,
        )
        self.relays.add(relay)
        self._by_cancel_key[connection.cancel_key] = relay
        self._client_sockets.add(client.socket)
        self._telemetry.session_opened(
            session.vitals, session.snapshot, (connection.host.name, connection.host.port)
        )
        self._upstream_of[relay] = upstream
        if bearer is not None:
            self._bearer_of[relay] = bearer
            self._expiries[relay] = asyncio.get_running_loop().call_later(
                bearer.token.expires_at - time.time(),
                relay.dismiss,
                "token expired",
                "this session's token has expired",
            )
        relay.start(connection.messages, client.unread, server.unread)
        self._follow_upstream(relay, session.vitals.profile)  # a reload may have come mid-login
        if self._draining:
            _drain_when_grown(relay)

    def _start_analysis(
        self, text: bytes, dialect: Dialect, done: Callable[[Script], None]
    ) -> None:
        self._spawn(self._analyse(text, dialect, done))

    async def _analyse(self, text: bytes, dialect: Dialect, done: Callable[[Script], None]) -> None:
        done(await self.parsers.analyse(text, dialect))

    def _start_cancel(self, request: Cancel, done: Callable[[], None]) -> None:
        self._spawn(self._cancels.sender(request)).add_done_callback(lambda _: done())

    def _on_closed(self, cancel_key: bytes, relay: Relay) -> None:
        self._cancels.forget(cancel_key)
        self._by_cancel_key.pop(cancel_key, None)
        self._upstream_of.pop(relay, None)
        self._bearer_of.pop(relay, None)
        if expiry := self._expiries.pop(relay, None):
            expiry.cancel()
        self.relays.discard(relay)
        session = relay.session
        vitals = session.vitals
        if session.fault is not None:
            log.error("session_crashed", session=vitals.login.session_id, exc_info=session.fault)
        self._telemetry.session_closed(vitals, session.closed)


def _login_of(startup: StartupRequest, address: str) -> Login:
    names = startup.user, startup.database, startup.application_name
    return Login(secrets.token_hex(6), *names, address, startup.settings, startup.search_path)


def _drain_when_grown(relay: Relay) -> None:
    wait = relay.session.vitals.connected + YOUNG_SECONDS - clock.now()
    asyncio.get_running_loop().call_later(max(wait, 0), relay.drain)


@lru_cache(maxsize=1024)
def _is_loopback(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback
