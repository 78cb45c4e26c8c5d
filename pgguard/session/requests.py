"""The session's main loop: one request after another, each ended by a ReadyForQuery."""

from typing import Final

from pgguard.policy.decide.rules import Rules
from pgguard.policy.decide.standing import Move, Phase, Wrapper
from pgguard.session import extended, progress, recovery, simple
from pgguard.session.commit import commit_wrapper
from pgguard.session.record.attempt import Outcome
from pgguard.session.replies import report_parameters
from pgguard.session.state import Aborted, Closing, State, Steps, upstream_lost
from pgguard.session.upstream import (
    drain,
    flush,
    has_had_its_turn,
    is_drained,
    require_client,
    send_own,
    send_sync,
)
from pgguard.wire import backend, tags
from pgguard.wire.errors import Error
from pgguard.wire.inbox import NO_MESSAGE

MAX_MESSAGES_IN_FLIGHT: Final = 4096

READY_IDLE: Final = backend.ReadyForQuery.build(status=b"I")
_READY_IN_TRANSACTION: Final = backend.ReadyForQuery.build(status=b"T")
_READY_FAILED: Final = backend.ReadyForQuery.build(status=b"E")


def serve(s: State) -> Steps:
    """Waits here rather than in helpers: each generator that a request enters costs CPU."""
    inbox = s.inbox
    request = s.request
    while True:
        failure = s.failure
        if failure is not None and not failure.reported:
            yield from recovery.report(s, failure)
        if s.copying:
            yield from drain(s)
            continue
        if s.grace_until and s.grace_until <= s.now and not request.started:
            yield from recovery.end_grace(s)
        tag = _next_tag(s)
        if tag == NO_MESSAGE:
            s.hungry = True
            yield
            s.hungry = False
            continue
        if (request.must_wait and tag != tags.SYNC) or s.queue.depth() >= MAX_MESSAGES_IN_FLIGHT:
            yield from drain(s)
            continue
        message = inbox.take()
        if not request.started and _starts_request(tag):
            _start_request(s)
        if tag == tags.QUERY or tag == tags.FUNCTION_CALL:
            yield from simple.on_query(s, tag, message)
        elif tag == tags.BIND:
            yield from extended.on_bind(s, message)
        elif tag == tags.EXECUTE:
            yield from extended.on_execute(s, message)
        elif tag == tags.DESCRIBE:
            steps = extended.on_describe(s, message)
            if steps is not None:
                yield from steps
        elif tag == tags.PARSE:
            yield from extended.on_parse(s, message)
        elif tag == tags.CLOSE:
            extended.on_close(s, message)
        elif tag == tags.FLUSH:
            flush(s)
        elif tag == tags.TERMINATE:
            yield from drain(s)
            raise Closing("client disconnected")
        if _ends_request(s, tag):
            if s.standing.wrapper is not Wrapper.NONE or request.guarded:
                yield from _close_own_scopes(s)
            if s.failure is None and (tag == tags.SYNC or s.unsynced):
                send_sync(s)
            while not is_drained(s):
                yield
            if s.failure is not None or s.standing.phase is Phase.FENCED:
                yield from _conclude_troubled(s)
            else:
                _conclude(s)
            _say_ready(s)
        if has_had_its_turn(s):
            yield


def _next_tag(s: State) -> int:
    inbox = s.inbox
    while inbox.remaining and inbox.buffered():
        inbox.take_rest()  # of a message that was refused or skipped
    tag = NO_MESSAGE if inbox.remaining or s.leave_by else inbox.peek()
    if tag == NO_MESSAGE:
        if s.rules.timed or inbox.closed:
            flush(s)  # so that the timers see when the server is done
        if s.queue.head is None:
            require_client(s)
    return tag


def _starts_request(tag: int) -> bool:
    """COPY messages here are left over from a COPY that failed. The server ignores them too."""
    of_copy = tag == tags.COPY_DATA or tag == tags.COPY_DONE or tag == tags.COPY_FAIL
    return not (of_copy or tag == tags.FLUSH or tag == tags.TERMINATE)


def _ends_request(s: State, tag: int) -> bool:
    if tag == tags.QUERY or tag == tags.FUNCTION_CALL:
        return not s.request.skips_query
    return tag == tags.SYNC


def _start_request(s: State) -> None:
    s.request.start(s.now)
    if s.generation != s.services.generation and s.standing.phase is Phase.IDLE:
        rules = s.services.rules_for(s.vitals.login)
        if rules is None:
            text = b"pgguard: the policy has changed, and no profile matches this login any more"
            raise Closing("no profile matches", Error.new("28000", text, fatal=True))
        adopt(s, rules)


def adopt(s: State, rules: Rules) -> None:
    vitals = s.vitals
    if rules.mode != vitals.mode:
        s.to_client.append(
            backend.ParameterStatus.build(name=b"pgguard.mode", value=rules.mode.encode())
        )
    s.rules = rules
    s.generation = s.services.generation
    vitals.profile = rules.name
    vitals.mode = rules.mode
    vitals.policy_hash = rules.policy_hash
    s.totals = s.services.observer.totals_for(vitals)


def _say_ready(s: State) -> None:
    request = s.request
    s.statements.withdraw()
    s.portals.withdraw()
    if s.server_status == tags.IDLE:
        s.dialect_changed = False
        s.portals.remove_all()
    s.confirm_by = 0.0
    if s.new_parameters:
        report_parameters(s)
    s.to_client.append(_ready(s))
    s.totals.requests.observe(s.now - request.started)
    request.started = 0.0


def _close_own_scopes(s: State) -> Steps:
    if s.request.must_wait:
        yield from drain(s)
    if s.failure is not None:
        return
    if s.request.guarded:
        send_own(s, recovery.RELEASE_GUARD)
    elif s.standing.phase is Phase.IDLE and s.standing.wrapper is not Wrapper.NONE:
        try:
            yield from commit_wrapper(s)
        except Aborted:
            return


def _conclude(s: State) -> None:
    standing = s.standing
    if s.server_status != _status_of(standing.phase):
        if s.rules.enforcing:
            raise upstream_lost("the server's transaction status is not the one expected")
        _follow_server(s)
    if standing.phase is Phase.IDLE:
        progress.end_attempt(s, Outcome.COMMITTED)
        standing.end()
    if len(s.request.held_tag):
        s.to_client.append(s.request.held_tag)


def _follow_server(s: State) -> None:
    """In observe mode, text that pgguard cannot read still runs, and may move the transaction."""
    standing = s.standing
    progress.end_attempt(s, Outcome.UNKNOWN)
    standing.end()
    if s.server_status != tags.IDLE:
        standing.move(Move.BEGIN)
    if s.server_status == tags.IN_FAILED_TRANSACTION:
        standing.move(Move.FAIL)


def _conclude_troubled(s: State) -> Steps:
    failure = s.failure
    if failure is not None:
        yield from recovery.recover(s, failure)
        s.failure = None
        return
    # A recovered read leaves no lock behind, unless the client will read on from it.
    reading_on = s.fence_held or s.portals.any_unfinished()
    if s.standing.wrapper is Wrapper.NONE or not reading_on:
        yield from recovery.roll_back(s)
    progress.end_attempt(s, Outcome.ROLLED_BACK)


def _status_of(phase: Phase) -> int:
    if phase is Phase.IDLE:
        return tags.IDLE
    return tags.IN_TRANSACTION if phase is Phase.OPEN else tags.IN_FAILED_TRANSACTION


def _ready(s: State) -> bytes:
    status = s.fence_status if s.standing.phase is Phase.FENCED else s.server_status
    if status == tags.IDLE:
        return READY_IDLE
    return _READY_IN_TRANSACTION if status == tags.IN_TRANSACTION else _READY_FAILED
