"""How a request comes to fail: an error from the server, a refusal, an interruption or a cancel."""

from typing import Final

from pgguard.policy.decide import wording
from pgguard.policy.decide.block import Phase
from pgguard.policy.decide.refusal import Refusal
from pgguard.session import errors
from pgguard.session.context import Context
from pgguard.session.record.attempt import Result
from pgguard.session.state import internal
from pgguard.session.state.failure import Failure
from pgguard.session.state.flow import Aborted, Closing, Steps
from pgguard.session.state.internal import Cancellation, Exchange, Hidden, InternalQuery
from pgguard.session.state.queue import Definition, Expected, Ready, Run
from pgguard.session.transaction import lifecycle, mask_errors
from pgguard.session.transaction.waiting import settle
from pgguard.sql.facts import Statement
from pgguard.wire.errors import Error

_READ_ONLY_VIOLATION: Final = "25006"
_CANCELLED: Final = "57014"


def _fail(s: Context, statement: Statement | None) -> Failure:
    failure = Failure(statement, s.block.phase is not Phase.IDLE)
    s.request.fail(failure)
    s.outbox.drop_tag()
    return failure


def observe(s: Context, refusal: Refusal, statement: Statement | None) -> bool:
    """In observe mode, count what would have been refused. True if that is all there is to do."""
    if s.rules.enforcing:
        return False
    s.record.refusal(s.transaction.attempt, refusal, statement)
    return True


def refuse(
    s: Context, refusal: Refusal, statement: Statement | None, afterwards: Exchange | None = None
) -> Steps:
    """Refuse in the statement's position: an earlier failure would have skipped it instead.

    The client is told once the server has rolled back.
    """
    if not observe(s, refusal, statement):
        yield from settle(s)
        _fail(s, statement).refuse(refusal, afterwards)
        raise Aborted


def interrupt(s: Context, refusal: Refusal) -> None:
    """Stop what the server is doing. Whatever it still sends for the request is hidden."""
    head = s.server.queue.head
    if observe(s, refusal, head.current() if isinstance(head, Run) else None):
        return
    _fail(s, None).refuse(refusal)
    for expected in s.server.queue.waiting():
        if isinstance(expected, Run):
            _skip_run(s, expected)
    cancel(s, True)


def end_idle(s: Context, refusal: Refusal) -> None:
    """No request is there to refuse, so the connection is."""
    failure = _fail(s, None)
    failure.refuse(refusal)
    failure.make_fatal()


def cancel(s: Context, insistent: bool) -> None:
    if s.server.queue.head is not None:
        s.server.cancel(insistent)
        s.deadlines.await_confirmation(s.clock.now)


def honour_cancel(s: Context) -> Steps:
    """The client's cancel found the server between statements, so fail as the server would have."""
    yield from settle(s)
    s.server.send_extended(internal.STUMBLE, Cancellation(2))
    yield from settle(s)


def skip(s: Context, statement: Statement | None, executed: bool) -> None:
    """Note a statement that failed or will not run: it shows what the client's unit was to be."""
    failure = s.request.failure
    if failure is None or statement is None:
        return
    failure.note_skipped(statement, executed)
    block = s.block
    key, digest = block.key, block.digest
    lifecycle.note_intent(s, statement)
    if s.transaction.savepoints and failure.statement is not statement:
        block.restore_key(key, digest)  # it may be the next unit's


def _skip_run(s: Context, run: Run) -> None:
    for statement in run.statements[run.index :]:
        skip(s, statement, True)


def on_server_error(s: Context, message: bytes) -> None:
    error = Error.parse(message)
    head = s.server.queue.head
    if error.fatal or head is None:
        raise Closing("server closed the connection", error, True)
    if s.masks is not None and mask_errors.ends_trial(s, s.masks, head, error):
        return
    earlier = s.request.failure
    failure = earlier or _fail(s, None)
    if isinstance(head, Hidden):
        head.fail(error)
    in_query = isinstance(head, Run) and head.portal is None
    if isinstance(head, Run) and in_query:
        _skip_run(s, head)
    for dropped in s.server.errored(not in_query and not isinstance(head, Ready)):
        _skip_dropped(s, dropped)
    if earlier is not None:
        return
    if isinstance(head, Cancellation):
        error = Error.new(_CANCELLED, b"canceling statement due to user request", fatal=False)
        message = error.build()
    refusal = _refusal_behind(s, error.sqlstate)
    if refusal is None and s.masks is not None:
        refusal = mask_errors.translate(s, s.masks, head, error)
        message = error.build()
    if refusal is None and not _is_pgguards(s, head):
        _pass_on(s, failure, head, error, message)
        return
    failure.hold_error(error, head if isinstance(head, InternalQuery) else None)
    if refusal is not None:
        failure.refuse(refusal)


def _is_pgguards(s: Context, failed: Expected) -> bool:
    if isinstance(failed, Cancellation):
        # In an open block a savepoint may revive it, as after any error. Observe mode never fences.
        return s.rules.enforcing and s.block.phase is not Phase.OPEN
    return isinstance(failed, Hidden)


def _pass_on(s: Context, failure: Failure, head: Expected, error: Error, message: bytes) -> None:
    failure.report(error.sqlstate)
    s.transaction.attempt.set_result(Result.FAILED)
    shifted = isinstance(head, Run) and head.offset > 0
    if isinstance(head, Run) and shifted:
        error.shift(len(s.dialect.decode(head.text[: head.offset])))
    annotated = errors.annotate(s, error, _is_revivable(s, failure))
    s.outbox.send(error.build() if annotated or shifted else message)


def _skip_dropped(s: Context, dropped: Expected) -> None:
    if isinstance(dropped, Run):
        _skip_run(s, dropped)
    elif isinstance(dropped, Definition) and dropped.prepared is not None:
        skip(s, dropped.prepared.statement, False)


def _refusal_behind(s: Context, sqlstate: str) -> Refusal | None:
    """The refusal that an error stands for, when pgguard brought the error about."""
    if not s.rules.enforcing:
        return None
    if sqlstate == _CANCELLED:
        return s.deadlines.overdue
    if sqlstate == _READ_ONLY_VIOLATION and s.transaction.ends_read_only:
        return wording.held_cursor()
    fenced = s.block.phase is Phase.FENCED
    if sqlstate != _READ_ONLY_VIOLATION or not (s.rules.read_only or s.request.sandboxed or fenced):
        return None
    s.block.reveal_write()
    if fenced:
        return wording.fenced("write")
    s.transaction.attempt.note_writing()
    return wording.hidden_write(s.rules.read_only, s.rules.require_key)


def _is_revivable(s: Context, failure: Failure) -> bool:
    """Whether a rollback to some savepoint may yet save the transaction."""
    if failure.at_commit or s.block.phase is Phase.FENCED:
        return False
    return s.request.has_read_savepoint or bool(s.transaction.savepoints)
