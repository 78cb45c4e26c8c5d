"""How a request comes to fail: an error from the server, a refusal, or an interruption."""

from typing import Final

from pgguard.policy.decide import wording
from pgguard.policy.decide.refusal import Refusal
from pgguard.policy.decide.standing import (
    Phase,
    Wrapper,
    Writing,
    commits,
    could_write,
    ends_transaction,
)
from pgguard.session import progress, truth
from pgguard.session.expected import Definition, Expected, Own, Ready, Run
from pgguard.session.record.attempt import Result
from pgguard.session.state import Aborted, Closing, Failure, State, Steps
from pgguard.session.upstream import settle
from pgguard.sql.facts import Control, Statement
from pgguard.wire.errors import Error

CONFIRM_SECONDS: Final = 5.0
_READ_ONLY_VIOLATION: Final = "25006"
_CANCELLED: Final = "57014"


def _fail(s: State, statement: Statement | None) -> Failure:
    failure = Failure(s.standing.phase is not Phase.IDLE)
    failure.statement = statement
    s.failure = failure
    s.request.held_tag = b""
    return failure


def doom(s: State, refusal: Refusal, statement: Statement | None) -> Failure:
    """Fail the request. The client is told once the server has rolled back."""
    failure = _fail(s, statement)
    failure.refusal = refusal
    failure.dooms = True
    return failure


def refuse(s: State, refusal: Refusal, statement: Statement | None) -> Steps:
    """Refuse in the statement's position: an earlier failure would have skipped it instead."""
    if not s.rules.enforcing:
        progress.count_refusal(s, refusal.rule, statement)
        return
    yield from settle(s)
    doom(s, refusal, statement)
    raise Aborted


def interrupt(s: State, refusal: Refusal) -> None:
    """Stop what the server is doing. Whatever it still sends for the request is hidden."""
    head = s.queue.head
    doom(s, refusal, None)
    if isinstance(head, Run):
        _skip_run(s, head)
    cancel(s)


def cancel(s: State) -> None:
    if s.queue.head is not None:
        s.wants_cancel = s.cancelling = True
        s.confirm_by = s.now + CONFIRM_SECONDS


def skip(s: State, statement: Statement | None, executed: bool) -> None:
    """Note a statement that failed or will not run: it shows what the client meant its unit to be.

    Transaction control counts only when `executed`, not when merely parsed or bound.
    """
    failure = s.failure
    if failure is None or statement is None:
        return
    if failure.statement is None:
        failure.statement = statement
    standing = s.standing
    key, digest = standing.key, standing.digest
    progress.note_intent(s, statement)
    if s.savepoints and failure.statement is not statement:
        standing.key, standing.digest = key, digest  # it may be the next unit's
    if not executed:
        return
    if statement.control is Control.BEGIN:
        failure.leaves_open = failure.in_block = True
    elif ends_transaction(statement):
        failure.leaves_open = statement.chain
        failure.holds_commit = commits(statement)
        failure.at_commit = failure.at_commit or (
            failure.holds_commit and failure.statement is statement
        )


def _skip_run(s: State, run: Run) -> None:
    for statement in run.statements[run.index :]:
        skip(s, statement, True)


def on_server_error(s: State, message: bytes) -> None:
    error = Error.parse(message)
    head = s.queue.head
    if error.fatal or head is None:
        raise Closing("server closed the connection", error, True)
    if isinstance(head, Own):
        head.failed = True
    first = s.failure is None
    failure = s.failure or _fail(s, None)
    s.copying = False
    if isinstance(head, Run) and head.portal is None:
        _skip_run(s, head)
    elif not isinstance(head, Ready):
        for dropped in s.queue.drop_until_sync():
            _skip_dropped(s, dropped)
        if s.queue.head is None:
            s.skipping = s.unsynced = True
            s.unflushed = False
    if not first:
        return
    failure.sqlstate = error.sqlstate
    failure.refusal = _refusal_behind(s, error.sqlstate)
    if failure.refusal is not None or isinstance(head, Own):
        failure.error = error
        failure.dooms = True
        return
    failure.reported = True
    s.attempt.result = Result.FAILED
    shifted = isinstance(head, Run) and head.offset > 0
    if isinstance(head, Run) and shifted:
        error.shift(len(head.text[: head.offset].decode(s.codec, "replace")))
    annotated = truth.annotate(s, error, is_revivable(s, failure))
    s.to_client.append(error.build() if annotated or shifted else message)


def _skip_dropped(s: State, dropped: Expected) -> None:
    if isinstance(dropped, Run):
        _skip_run(s, dropped)
    elif isinstance(dropped, Definition) and dropped.prepared is not None:
        skip(s, dropped.prepared.statement, False)


def _refusal_behind(s: State, sqlstate: str) -> Refusal | None:
    """The refusal that an error stands for, when pgguard brought the error about."""
    if not s.rules.enforcing:
        return None
    if sqlstate == _CANCELLED:
        return s.overdue
    fenced = s.standing.phase is Phase.FENCED
    if sqlstate == _READ_ONLY_VIOLATION and (s.rules.read_only or s.request.sandboxed or fenced):
        return caught_writing(s)
    return None


def caught_writing(s: State) -> Refusal:
    """What looked like a read, and was run read-only, tried to write."""
    s.standing.writing = Writing.CERTAIN
    if s.standing.phase is Phase.FENCED:
        return wording.fenced("write")
    s.attempt.writing = True
    if s.rules.read_only:
        return wording.hidden_write_not_allowed()
    return wording.hidden_write(s.rules.require_key)


def is_revivable(s: State, failure: Failure) -> bool:
    """Whether a rollback to some savepoint may yet save the transaction."""
    if failure.dooms or failure.at_commit or s.standing.phase is Phase.FENCED:
        return False
    return s.request.guarded or bool(s.savepoints)


def commit_in_flight(s: State) -> bool:
    """Whether the server has been sent anything that could commit, with no outcome on record."""
    standing = s.standing
    autocommit = standing.phase is Phase.IDLE and standing.wrapper is Wrapper.NONE
    if s.failure is not None and s.failure.sqlstate:
        return False
    if autocommit and s.attempt.writing and s.failure is None and not s.unsynced:
        return True  # also once ReadyForQuery has come, until the session has recorded the commit
    for expected in s.queue.waiting():
        if isinstance(expected, Run):
            due = expected.statements[expected.index :]
            if any(commits(each) or each.standalone for each in due):
                return True
            if any(ends_transaction(each) for each in due[:-1]):
                return True
            if autocommit and (expected.portal is None or any(each.may_commit for each in due)):
                return True
        elif autocommit and isinstance(expected, Ready) and s.failure is None:
            return True
    return False


def write_in_flight(s: State) -> bool:
    return s.attempt.writing or any(
        could_write(statement)
        for expected in s.queue.waiting()
        if isinstance(expected, Run)
        for statement in expected.statements[expected.index :]
    )
