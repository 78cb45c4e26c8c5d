"""The session's main loop: one request after another, each ended by a ReadyForQuery."""

from typing import Final

from pgguard.policy.rules import Rules
from pgguard.policy.standing import Move, Phase, Wrapper
from pgguard.session import extended, progress, recovery, simple
from pgguard.session.attempt import Outcome
from pgguard.session.commit import commit_wrapper
from pgguard.session.replies import report_parameters
from pgguard.session.state import Aborted, Closing, State, Steps, upstream_lost
from pgguard.session.upstream import drain, flush, require_client, send_own, send_sync, take_turns
from pgguard.wire import backend, tags
from pgguard.wire.errors import Error
from pgguard.wire.inbox import NO_MESSAGE

MAX_MESSAGES_IN_FLIGHT: Final = 4096

READY_IDLE: Final = backend.ReadyForQuery.build(status=b"I")
_READY_IN_TRANSACTION: Final = backend.ReadyForQuery.build(status=b"T")
_READY_FAILED: Final = backend.ReadyForQuery.build(status=b"E")


def serve(s: State) -> Steps:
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
        while inbox.remaining and inbox.buffered():
            inbox.take_rest()  # of a message that was refused or skipped
        tag = NO_MESSAGE if inbox.remaining or s.leave_by else inbox.peek()
        if tag == NO_MESSAGE:
            if s.rules.timed or inbox.closed:
                flush(s)  # so that the timers see when the server is done
            if s.queue.head is None:
                require_client(s)
            s.hungry = True
            yield
            s.hungry = False
        elif tag == tags.COPY_DATA or tag == tags.COPY_DONE or tag == tags.COPY_FAIL:
            inbox.take()  # left over from a COPY that failed; the server would ignore it too
        elif (request.must_wait and tag != tags.SYNC) or s.queue.depth() >= MAX_MESSAGES_IN_FLIGHT:
            yield from drain(s)
        else:
            yield from _on_message(s, tag, inbox.take())
            if s.turn_left > 1:
                s.turn_left -= 1
            else:
                yield from take_turns(s)


def _on_message(s: State, tag: int, message: bytes) -> Steps:
    if tag == tags.TERMINATE:
        yield from drain(s)
        raise Closing("client disconnected")
    if tag == tags.FLUSH:
        flush(s)
        return
    if not s.request.started:
        _start_request(s)
    if tag == tags.QUERY or tag == tags.FUNCTION_CALL:
        yield from simple.on_query(s, tag, message)
        if not s.request.skips_query:
            yield from _finish_request(s, False)
    elif tag == tags.BIND:
        yield from extended.on_bind(s, message)
    elif tag == tags.EXECUTE:
        yield from extended.on_execute(s, message)
    elif tag == tags.SYNC:
        yield from _finish_request(s, True)
    elif tag == tags.DESCRIBE:
        yield from extended.on_describe(s, message)
    elif tag == tags.PARSE:
        yield from extended.on_parse(s, message)
    else:
        extended.on_close(s, message)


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


def _finish_request(s: State, by_sync: bool) -> Steps:
    standing = s.standing
    request = s.request
    if standing.wrapper is not Wrapper.NONE or request.guarded:
        yield from _close_own_scopes(s)
    if s.failure is None and (by_sync or s.unsynced):
        send_sync(s)
    yield from drain(s)
    failure = s.failure
    if failure is not None:
        yield from recovery.recover(s, failure)
        s.failure = None
    elif standing.phase is Phase.FENCED:
        yield from _conclude_fenced(s)
    else:
        _conclude(s)
    s.statements.withdraw()
    s.portals.withdraw()
    if s.server_status == tags.IDLE:
        s.dialect_changed = False
        if s.portals.confirmed:
            s.portals.confirmed.clear()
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
    if s.request.held_tag:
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


def _conclude_fenced(s: State) -> Steps:
    """A recovered read leaves no lock behind, unless the client will read on from it."""
    reading_on = s.fence_held or any(not each.finished for each in s.portals.confirmed.values())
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
