"""The session's main loop: one request after another, each ended by a ReadyForQuery."""

from typing import Final

from pgguard.policy.decide.block import Phase, Wrapper
from pgguard.session import reloading
from pgguard.session.client import express, extended, simple
from pgguard.session.context import Context
from pgguard.session.record.attempt import Outcome
from pgguard.session.state.flow import Aborted, Closing, Steps, upstream_lost
from pgguard.session.state.internal import InternalQuery
from pgguard.session.transaction import pins, read_savepoint, recovery
from pgguard.session.transaction.commit import commit_wrapper
from pgguard.session.transaction.lifecycle import Then, end_transaction
from pgguard.session.transaction.waiting import drain, is_congested, is_drained
from pgguard.wire import backend, tags
from pgguard.wire.inbox import LARGE_MESSAGE_BYTES, NO_MESSAGE

READY_IDLE: Final = backend.ReadyForQuery.build(status=b"I")
_READY_IN_TRANSACTION: Final = backend.ReadyForQuery.build(status=b"T")
_READY_FAILED: Final = backend.ReadyForQuery.build(status=b"E")


def serve(s: Context) -> Steps:
    """Waits here rather than in helpers: each generator that a request enters costs CPU."""
    inbox = s.inbox
    request = s.request
    server = s.server
    while True:
        s.client.set_awaited(False)
        if request.is_sent:
            if not is_drained(s):
                yield  # meanwhile `end_at_once` may end it, and `express` start another
                continue
            request.set_sent(False)
            if _is_troubled(s):
                yield from _conclude_troubled(s)
            else:
                _conclude(s)
                deferred = s.transaction.memory.deferred
                if deferred is not None and server.status == tags.IDLE:
                    yield from recovery.run_deferred(s, deferred)
            _say_ready(s)
            if s.clock.turn_is_over():
                yield
        failure = request.failure
        if failure is not None and not failure.reported:
            yield from recovery.report(s, failure)
        if server.copying:
            yield from drain(s)
            continue
        grace_until = s.deadlines.grace_until
        if grace_until and grace_until <= s.clock.now and not request.started:
            yield from recovery.end_grace(s)
        tag = _next_tag(s)
        if tag == NO_MESSAGE:
            s.client.set_awaited(True)
            yield  # meanwhile `express` may start a request, and `end_at_once` end it
            continue
        is_query = tag == tags.QUERY or tag == tags.FUNCTION_CALL
        if (request.must_wait and tag != tags.SYNC) or (is_query and not _is_quiet(s)):
            yield from drain(s)
            continue
        if is_congested(s):
            yield
            continue
        if (tag == tags.BIND or tag == tags.PARSE) and express.forward_buffered(s):
            if s.clock.wants_turn:
                yield
            continue
        message = inbox.take()
        if reloading.is_stale(s) and _starts_request(tag):
            reloading.follow_policy(s, False)
        if not request.started and _starts_request(tag):
            request.start(s.clock.now)
        # After an error the server would discard a Query too, so it does not end the request.
        ends_request = tag == tags.SYNC or (is_query and request.failure is None)
        is_large = len(message) + inbox.remaining > LARGE_MESSAGE_BYTES
        if is_large and s.client.start_large():
            request.set_cancelled(True)
        if is_query:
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
            server.flush()
        elif tag == tags.TERMINATE:
            yield from drain(s)
            raise Closing("client disconnected")
        if is_large:
            message = b""  # or it would be kept until the next one
            s.client.end_large()
        if ends_request:
            if s.block.wrapper is not Wrapper.NONE or request.has_read_savepoint:
                yield from _close_own_scopes(s)
            if request.failure is None and (tag == tags.SYNC or not server.is_synced()):
                server.send_sync()
            if s.transaction.pinned_session_in:
                pins.take_back(s)
            request.set_sent(True)
        elif s.clock.turn_is_over():
            yield


def end_at_once(s: Context) -> bool:
    """Does what `serve` would, if that is only to end a request that went well, and wait."""
    if not s.request.is_sent or not s.server.is_at_rest() or _is_troubled(s):
        return False
    if not s.inbox.is_empty() or s.client.finished or s.deadlines.stops_requests():
        return False
    if s.transaction.memory.deferred is not None or not is_drained(s):
        return False
    s.request.set_sent(False)
    _conclude(s)
    _say_ready(s)
    s.request.set_cancelled(False)
    s.client.set_awaited(True)
    return True


def _is_troubled(s: Context) -> bool:
    return s.request.failure is not None or s.block.phase is Phase.FENCED


def _next_tag(s: Context) -> int:
    inbox = s.inbox
    while inbox.remaining and inbox.buffered():
        inbox.take_rest()  # of a message that was refused or skipped
    tag = NO_MESSAGE if inbox.remaining or s.deadlines.leave_by else inbox.peek()
    if tag == NO_MESSAGE:
        if s.rules.timed or s.client.finished:
            s.server.flush()  # so that the timers see when the server is done
        if s.server.queue.head is None:
            s.request.set_cancelled(False)  # as a server that is waiting for its client would
            s.client.require_more()
    return tag


def _is_quiet(s: Context) -> bool:
    return s.server.is_synced() or s.server.is_at_rest()


def _starts_request(tag: int) -> bool:
    """COPY messages here are left over from a COPY that failed. The server ignores them too."""
    of_copy = tag == tags.COPY_DATA or tag == tags.COPY_DONE or tag == tags.COPY_FAIL
    return not (of_copy or tag == tags.FLUSH or tag == tags.TERMINATE)


def _say_ready(s: Context) -> None:
    request = s.request
    is_idle = s.server.status == tags.IDLE
    s.statements.withdraw()
    s.portals.withdraw()
    if is_idle:
        s.portals.forget_all()
    s.dialect.end_request(is_idle)
    s.block.end_request()
    s.deadlines.confirmed()
    s.outbox.end_request(_ready(s))
    s.record.totals.requests.observe(s.clock.now - request.started)
    request.end()


def _close_own_scopes(s: Context) -> Steps:
    if s.request.must_wait:
        yield from drain(s)
    if s.request.failure is not None:
        return
    if s.request.has_read_savepoint:
        s.server.send_internal(InternalQuery(read_savepoint.RELEASE))
    elif s.block.phase is Phase.IDLE and s.block.wrapper is not Wrapper.NONE:
        try:
            yield from commit_wrapper(s)
        except Aborted:
            return


def _conclude(s: Context) -> None:
    block = s.block
    if s.server.status != _status_of(block.phase):
        if s.rules.enforcing:
            raise upstream_lost("the server's transaction status is not the one expected")
        _follow_server(s)
    if block.phase is Phase.IDLE:
        end_transaction(s, Outcome.COMMITTED, Then.IDLE)


def _follow_server(s: Context) -> None:
    """In observe mode, text that pgguard cannot read still runs, and may move the transaction."""
    end_transaction(s, Outcome.UNKNOWN, Then.IDLE)
    if s.server.status != tags.IDLE:
        s.block.assume_open()
    if s.server.status == tags.IN_FAILED_TRANSACTION:
        s.block.fail()


def _conclude_troubled(s: Context) -> Steps:
    failure = s.request.failure
    if failure is not None:
        yield from recovery.recover(s, failure)
        return
    # A recovered read leaves no lock behind, unless the client will read on from it.
    reading_on = s.fence.holds_reads or s.portals.any_unfinished()
    if s.block.wrapper is Wrapper.NONE or not reading_on:
        yield from recovery.roll_back(s)
    end_transaction(s, Outcome.ROLLED_BACK, Then.UNCHANGED)


def _status_of(phase: Phase) -> int:
    if phase is Phase.IDLE:
        return tags.IDLE
    return tags.IN_TRANSACTION if phase is Phase.OPEN else tags.IN_FAILED_TRANSACTION


def _ready(s: Context) -> bytes:
    status = s.fence.status if s.block.phase is Phase.FENCED else s.server.status
    if status == tags.IDLE:
        return READY_IDLE
    return _READY_IN_TRANSACTION if status == tags.IN_TRANSACTION else _READY_FAILED
