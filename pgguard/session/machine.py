"""The session as its driver sees it: bytes and times in, actions out.

Call one of the entry points with the time. Then do what the methods under "Actions" ask. No method
raises: whatever goes wrong sets `closed`.
"""

from collections.abc import Callable
from typing import Final

from pgguard import __version__
from pgguard.policy.decide.block import Phase
from pgguard.policy.decide.limits import LIMITS_STATUS
from pgguard.policy.decide.rules import Rules
from pgguard.policy.decide.scope import EVERY_SETTING, SCOPE_STATUS
from pgguard.session import closing, timers
from pgguard.session.client import express, requests
from pgguard.session.client.replies import Replies
from pgguard.session.context import Context, mode_status
from pgguard.session.record.attempt import MAX_LISTED_STATEMENTS
from pgguard.session.record.events import Activity, ActivitySnapshot, Login
from pgguard.session.services import Services
from pgguard.session.state.flow import Closing, upstream_lost
from pgguard.session.state.queue import Run
from pgguard.session.transaction.in_flight import commit_in_flight, running
from pgguard.session.transaction.recovery import recovery_failed
from pgguard.sql.facts import Dialect, Script
from pgguard.wire import backend
from pgguard.wire.errors import Error
from pgguard.wire.frames import ProtocolError
from pgguard.wire.inbox import LARGE_MESSAGE_BYTES

_VERSION: Final = backend.parameter_status(b"pgguard.version", __version__.encode())


class Session:
    def __init__(
        self,
        services: Services,
        login: Login,
        rules: Rules,
        parameters: dict[bytes, bytes],
        session_key: str,
        now: float,
    ) -> None:
        """`parameters` are those that the server reported during login."""
        s = Context(services, login, rules, session_key, now)
        self.context = s
        self.vitals = s.record.vitals
        self.closed = ""  # the reason, once the session has ended
        self.fault: Exception | None = None  # a bug in pgguard that ended it
        self._replies = Replies(s)
        self._steps = requests.serve(s)
        self._advance: Callable[[], None] = self._steps.__next__
        self._draining = False
        self._why_leave: Callable[[Context], Closing] = closing.shutting_down
        for name, value in parameters.items():
            s.outbox.note_reported(name, value)
            s.dialect.note_parameter(name, value)
        session_id = login.session_id.encode()
        s.outbox.send(_VERSION)
        s.outbox.send(backend.parameter_status(b"pgguard.session", session_id))
        s.outbox.send(mode_status(rules.mode))
        if rules.profile.scope_settings != EVERY_SETTING:  # `pgguard run` must know
            patterns = ",".join(rules.profile.scope_settings).encode()
            s.outbox.send(backend.ParameterStatus.build(name=SCOPE_STATUS.encode(), value=patterns))
        if rules.limits and rules.enforcing:  # for `pgguard mcp` to tell its model
            name = LIMITS_STATUS.encode()
            s.outbox.send(backend.ParameterStatus.build(name=name, value=rules.limits))
        s.outbox.send(requests.READY_IDLE)
        self.resume(now)

    # Entry points.

    def from_client(self, data: bytes, now: float) -> bool:
        """True if the only action is `take_for_server`."""
        if self.closed:
            return False
        s = self.context
        if s.record.measures and s.block.phase is Phase.OPEN and s.server.queue.head is None:
            s.transaction.attempt.use().note_pause(now - s.client.heard_at)
        s.client.hear(now)
        s.clock.start_turn(now)
        try:
            taken = express.forward(s, data)
        except Exception as error:
            self._fail(error)
            return False
        if taken and s.request.is_sent:
            s.client.set_awaited(False)
            return self._rest()
        s.inbox.feed(data[taken:] if taken else data)
        self.resume(now)
        return False

    def from_server(self, data: bytes, now: float) -> bool:
        """True if the only action is `take_for_client`."""
        if self.closed:
            return False
        s = self.context
        s.clock.start_turn(now)
        s.client.hear(now)
        try:
            self._replies.feed(data)
            if not self._draining and requests.end_at_once(s):
                return self._rest()
        except Exception as error:
            self._fail(upstream_lost(str(error)) if isinstance(error, ProtocolError) else error)
        self.resume(now)
        return False

    def client_finished(self, now: float) -> None:
        """The client will send no more. What it has sent is still served, as Postgres would."""
        self.context.client.finish()
        self.resume(now)

    def client_lost(self, now: float) -> None:
        self._why_leave = _client_lost
        self.terminate(now)

    def client_cancelled(self, now: float) -> None:
        """Stops the request wherever it is: on the server, or still in pgguard's hands."""
        s = self.context
        if s.client.awaits_room():
            s.client.cancel_unread()
        is_waiting = s.client.awaited and s.server.queue.head is None
        if self.closed or not s.request.started or is_waiting or s.request.failure is not None:
            return
        s.request.set_cancelled(True)
        s.server.cancel(not commit_in_flight(s))
        self.resume(now)

    def server_lost(self, now: float) -> None:
        s = self.context
        s.clock.set(now)
        is_recovering = s.deadlines.confirm_by > 0
        self._close(recovery_failed() if is_recovering else upstream_lost("the server closed it"))

    def analysed(self, script: Script, now: float) -> None:
        self.context.client.hand_back(script)
        self.resume(now)

    def cancel_sent(self, now: float) -> None:
        if not self.closed:
            self.context.server.cancel_arrived()
        self.resume(now)

    def policy_changed(self, now: float) -> None:
        if self.context.services.rules_for(self.vitals.login) is None:
            self._why_leave = closing.no_profile
            self.terminate(now)

    def move(self, now: float) -> None:
        """The policy now gives this login another server."""
        self._why_leave = closing.moved
        self.drain(now)

    def dismiss(self, reason: str, why: str, now: float) -> None:
        """The login is no longer good. Unlike a drain, this lets no new transaction start."""
        self.context.dismiss(reason, why)
        self._why_leave = closing.dismissed
        self.drain(now)

    def drain(self, now: float) -> None:
        """Close as soon as no transaction is open."""
        self._draining = True
        self.resume(now)

    def terminate(self, now: float) -> None:
        """Close now, waiting a moment only to learn the outcome of a commit that is in flight."""
        self.context.deadlines.leave_soon(now)
        self.resume(now)

    def set_paused(self, paused: bool) -> None:
        """Whether the client is left unread, because a buffer is full."""
        self.context.client.set_paused(paused)

    def buffer_drained(self, now: float) -> None:
        """While a buffer was full the client was not being read, so the silence was not its own."""
        self.context.client.hear(now)

    def room_given(self, given: bool, now: float) -> None:
        """The answer to `wants_room`. Without room, the message is refused."""
        self.context.inbox.admit(given)
        self.context.client.hear(now)
        self.resume(now)

    def sent_too_slowly(self, now: float) -> None:
        self.context.clock.set(now)
        self._fail(ProtocolError("a large message arrived too slowly, while others waited for it"))

    def tick(self, now: float) -> None:
        if self.closed:
            return
        self.context.clock.set(now)
        try:
            timers.expire(self.context)
        except Exception as error:
            self._fail(error)
        self.resume(now)

    def resume(self, now: float) -> None:
        if self.closed:
            return
        s = self.context
        s.clock.start_turn(now)
        try:
            must_leave = s.deadlines.leave_by > 0
            if must_leave and closing.can_be_stopped(s):
                raise self._why_leave(s)
            self._advance()
            if (
                closing.can_be_stopped(s)
                if must_leave
                else self._draining and closing.is_at_rest(s)
            ):
                raise self._why_leave(s)
        except Exception as error:
            self._fail(error)
        if not self.closed:
            self._rest()

    def _rest(self) -> bool:
        """Whether the deadline is sure not to have come nearer, if all went well."""
        s = self.context
        self.vitals.show(_activity(s), s.transaction.attempt.started)
        return not s.rules.timed

    # Actions.

    def take_for_client(self) -> bytes:
        return self.context.outbox.take()

    def take_for_server(self) -> bytes:
        return self.context.server.take_output()

    def take_cancel(self) -> bool:
        """If true, cancel the backend's query, and then call `cancel_sent`."""
        return self.context.server.take_cancel()

    def take_long_text(self) -> bytes | None:
        """SQL to analyse elsewhere, in `dialect()`. Give the result to `analysed`."""
        return self.context.client.take_long_text()

    def dialect(self) -> Dialect:
        return self.context.dialect.current

    def wants_turn(self) -> bool:
        """If true, call `resume` once other sessions have run."""
        return self.context.clock.wants_turn

    def wants_room(self) -> int:
        """If not 0, the size of a large message. Read no more of it before `room_given`."""
        return self.context.client.awaits_room()

    def unread_of_large(self) -> int:
        """How much of the message that was given room is still to come."""
        return self.context.inbox.missing()

    def needs_its_room(self) -> bool:
        s = self.context
        if s.inbox.admitted or s.client.handling_large:
            return True
        owed = s.server.queue.waiting()
        return any(isinstance(each, Run) and len(each.text) > LARGE_MESSAGE_BYTES for each in owed)

    def transaction_began(self, otherwise: float) -> float:
        attempt = self.context.transaction.attempt
        return attempt.started if attempt.statement_count else otherwise

    def wants_input(self, buffer_bytes: int) -> bool:
        client = self.context.client
        return not client.finished and (client.awaited or client.inbox.buffered() < buffer_bytes)

    def snapshot(self) -> ActivitySnapshot:
        s = self.context
        # Between an Execute and its Sync, a request is open although it is the client who rests.
        is_running = s.request.started > 0 and (
            s.server.queue.head is not None or not s.client.awaited
        )
        return ActivitySnapshot(
            s.transaction.attempt,
            s.record.last_statement,
            running(s)[:MAX_LISTED_STATEMENTS],
            is_running,
            s.request.started if is_running else s.client.heard_at,
            s.request.number,
            s.outbox.parameters.get(b"application_name", b""),
        )

    def deadline(self) -> float:
        """When to call `tick`."""
        return timers.NEVER if self.closed else timers.next_deadline(self.context)

    def _fail(self, error: Exception) -> None:
        if isinstance(error, Closing):
            self._close(error)
        elif isinstance(error, ProtocolError):
            text = f"pgguard: protocol error: {error}".encode()
            self._close(Closing("protocol error", Error.new("08P01", text, fatal=True)))
        else:
            self.fault = error
            text = b"pgguard: an internal error closed this connection"
            self._close(Closing("internal error", Error.new("XX000", text, fatal=True)))

    def _close(self, why: Closing) -> None:
        if self.closed:
            return
        self.closed = why.reason
        try:
            closing.close(self.context, why, not self._replies.mid_row())
        except Exception as error:
            self.fault = error
        # The generator refers to the context, and would keep its buffers until a collection.
        self._steps.close()


def _client_lost(s: Context) -> Closing:
    return Closing("client lost")


def _activity(s: Context) -> Activity:
    phase = s.block.phase
    if phase is Phase.IDLE:
        return Activity.ACTIVE if s.request.started else Activity.IDLE
    if phase is Phase.OPEN:
        return Activity.IN_TRANSACTION
    return Activity.FAILED if phase is Phase.FAILED else Activity.FENCED
