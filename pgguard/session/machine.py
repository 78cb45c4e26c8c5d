"""The session as its driver sees it.

Call one of the `Session` methods with the time, then send what `state.to_client` and
`state.to_server` hold, and serve `state.unread`, `state.wants_cancel`, `state.wants_turn` and
`deadline()`. No method raises: whatever goes wrong sets `closed`.
"""

from collections.abc import Callable
from typing import Final

from pgguard import __version__
from pgguard.policy.decide.rules import Rules
from pgguard.policy.decide.standing import Phase
from pgguard.session import ending, failures, requests, timers
from pgguard.session.record.events import Activity, Login
from pgguard.session.recovery import recovery_failed
from pgguard.session.replies import Replies, note_parameter
from pgguard.session.state import Closing, Services, State, upstream_lost
from pgguard.sql.facts import Script
from pgguard.wire import backend
from pgguard.wire.errors import Error
from pgguard.wire.frames import ProtocolError

WORK_PER_TURN: Final = 256
_VERSION: Final = backend.ParameterStatus.build(name=b"pgguard.version", value=__version__.encode())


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
        s = State(services, login, rules, session_key, now)
        self.state = s
        self.closed = ""  # the reason, once the session has ended
        self.fault: Exception | None = None  # a bug in pgguard that ended it
        self._replies = Replies(s)
        self._steps = requests.serve(s)
        self._advance: Callable[[], None] = self._steps.__next__
        self._draining = False
        self._client_gone = False
        s.parameters = parameters
        for name, value in parameters.items():
            note_parameter(s, name, value)
        session_id = login.session_id.encode()
        s.to_client.append(_VERSION)
        s.to_client.append(backend.ParameterStatus.build(name=b"pgguard.session", value=session_id))
        requests.adopt(s, rules)
        s.to_client.append(requests.READY_IDLE)
        self.resume(now)

    def from_client(self, data: bytes, now: float) -> None:
        self.state.inbox.feed(data)
        self.state.heard_at = now
        self.resume(now)

    def from_server(self, data: bytes, now: float) -> None:
        if self.closed:
            return
        s = self.state
        s.now = s.heard_at = now
        try:
            self._replies.feed(data)
        except Exception as error:
            self._fail(upstream_lost(str(error)) if isinstance(error, ProtocolError) else error)
        self.resume(now)

    def client_finished(self, now: float) -> None:
        """The client will send no more. What it has sent is still served, as Postgres would."""
        self.state.inbox.closed = True
        self.resume(now)

    def client_lost(self, now: float) -> None:
        self._client_gone = True
        self.terminate(now)

    def server_lost(self, now: float) -> None:
        s = self.state
        s.now = now
        self._close(recovery_failed() if s.confirm_by else upstream_lost("the server closed it"))

    def analysed(self, script: Script, now: float) -> None:
        self.state.analysed = script
        self.resume(now)

    def cancel_sent(self, now: float) -> None:
        self.state.cancelling = False
        self.resume(now)

    def drain(self, now: float) -> None:
        """Close as soon as no transaction is open."""
        self._draining = True
        self.resume(now)

    def terminate(self, now: float) -> None:
        """Close now, waiting a moment only to learn the outcome of a commit that is in flight."""
        self.state.leave_by = self.state.leave_by or now + failures.CONFIRM_SECONDS
        self.resume(now)

    def deadline(self) -> float:
        return timers.NEVER if self.closed else timers.next_deadline(self.state)

    def tick(self, now: float) -> None:
        if self.closed:
            return
        self.state.now = now
        try:
            timers.expire(self.state)
        except Exception as error:
            self._fail(error)
        self.resume(now)

    def resume(self, now: float) -> None:
        if self.closed:
            return
        s = self.state
        s.now = now
        s.turn_left = WORK_PER_TURN
        s.wants_turn = False
        try:
            if s.leave_by and ending.can_be_stopped(s):
                raise self._leaving()
            self._advance()
            if ending.can_be_stopped(s) if s.leave_by else self._draining and ending.is_at_rest(s):
                raise self._leaving()
        except Exception as error:
            self._fail(error)
        if not self.closed:
            self._update_vitals()

    def _leaving(self) -> Closing:
        return Closing("client lost") if self._client_gone else ending.shutting_down(self.state)

    def _update_vitals(self) -> None:
        s = self.state
        vitals = s.vitals
        phase = s.standing.phase
        if phase is Phase.IDLE:
            vitals.activity = Activity.ACTIVE if s.request.started else Activity.IDLE
        elif phase is Phase.OPEN:
            vitals.activity = Activity.IN_TRANSACTION
        else:
            vitals.activity = Activity.FAILED if phase is Phase.FAILED else Activity.FENCED
        vitals.transaction_started = s.attempt.started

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

    def _close(self, closing: Closing) -> None:
        if self.closed:
            return
        self.closed = closing.reason
        try:
            ending.close(self.state, closing, not self._replies.mid_row())
        except Exception as error:
            self.fault = error
        # The generator refers to the state, and would keep its buffers until a collection.
        self._steps.close()
