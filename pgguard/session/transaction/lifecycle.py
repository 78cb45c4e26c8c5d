"""Follows statements as they start and complete. Every transaction ends in `end_transaction`."""

from enum import Enum

from pgguard.policy.decide.block import Phase, Writing, commits, could_write, ends_transaction
from pgguard.policy.decide.verdicts import note_attempt
from pgguard.session.context import Context
from pgguard.session.record.attempt import Attempt, Outcome, Result
from pgguard.session.state.flow import Closing, upstream_lost
from pgguard.session.state.names import Prepared
from pgguard.sql.facts import Control, Kind, Naming, Statement
from pgguard.wire.frames import row_count


class Then(Enum):
    """Where the end of the server's transaction leaves the client."""

    IDLE = "idle"
    CHAINED = "chained"
    FENCED = "fenced"
    UNCHANGED = "unchanged"  # behind the fence as before, or on its way out


def end_transaction(s: Context, outcome: Outcome, then: Then) -> None:
    transaction = s.transaction
    attempt = transaction.attempt
    block = s.block
    succeeded = attempt.result is Result.SUCCEEDED
    was_begun = attempt.statement_count > 0 or not succeeded
    transaction.reset(was_begun, s.services.generation)
    s.deadlines.end_transaction()
    if was_begun and not (succeeded and _only_ends(attempt)):
        attempt.end(outcome, s.clock.now)
        if attempt.writing and attempt.outcome is Outcome.COMMITTED:
            s.request.note_commit()
        s.record.transaction(attempt, block.writing is Writing.CERTAIN)
    if then is Then.FENCED:
        if block.phase is not Phase.FENCED:
            s.fence.blame(attempt.rule)
        block.fence(s.rules.recovers)
        s.fence.show_failed()
    elif then is not Then.UNCHANGED:
        block.end(then is Then.CHAINED)


def _only_ends(attempt: Attempt) -> bool:
    """A COMMIT or ROLLBACK with no transaction before it is not an attempt at anything."""
    return attempt.statement_count == 1 and ends_transaction(attempt.statements[0])


def list_statement(s: Context, statement: Statement) -> None:
    attempt = s.transaction.attempt
    attempt.add_statement(statement, s.clock.now, s.block.phase is Phase.FENCED)
    s.record.statement(statement)
    if s.record.measures:
        if attempt.statement_count == 1:
            attempt.use().note_start(s.block.phase is not Phase.IDLE)
        elif attempt.statement_count > len(attempt.statements):
            attempt.use().note_later(statement)


def note_intent(s: Context, statement: Statement) -> None:
    """The statement was sent by the client, whether or not it will run."""
    block = s.block
    note_attempt(s.rules, block, statement)
    if s.rules.exempts and statement.control is Control.NONE and not statement.inert:
        s.transaction.attempt.note_subject(s.rules.is_exempt(statement))
    if block.phase is not Phase.FENCED and block.has_written():
        attempt = s.transaction.attempt
        attempt.note_writing()
        attempt.note_key(block.active_key())


def start_statement(s: Context, statement: Statement) -> None:
    list_statement(s, statement)
    note_intent(s, statement)
    s.dialect.note_statement(statement)
    s.settings.note_statement(statement)
    if s.masks is not None:
        s.masks.note_statement(statement)
    if not statement.plain:
        s.transaction.set_pinned(False)
    if statement.may_commit or (statement.standalone and could_write(statement)):
        if s.block.is_autocommit():
            s.transaction.attempt.note_possible_commit()


def complete_statement(s: Context, statement: Statement, tag: bytes) -> None:
    """`tag` is the statement's CommandComplete message, or empty if it sent none."""
    if ends_transaction(statement):
        then = Then.CHAINED if statement.chain else Then.IDLE
        end_transaction(s, _outcome_of(statement, tag), then)
        return
    if statement.control is Control.NONE:
        _record_work(s.transaction.attempt, statement, tag)
        if len(statement.settings):
            s.record.scope.note(statement, s.rules)
    elif statement.control is not Control.BEGIN:
        _follow_savepoints(s, statement)
    if statement.naming is not Naming.NONE:
        _follow_names(s, statement)
    s.block.complete(statement)
    if s.deadlines.overdue is not None and s.transaction.attempt.may_have_committed:
        if s.rules.enforcing:
            # The cancel may have ended its wait for a standby, which the server calls success.
            raise Closing("it was cancelled as it ended")
    if statement.standalone and s.block.phase is Phase.IDLE:
        end_transaction(s, Outcome.COMMITTED, Then.IDLE)


def _outcome_of(statement: Statement, tag: bytes) -> Outcome:
    if not commits(statement) or tag.endswith(b"ROLLBACK\0"):
        return Outcome.ROLLED_BACK
    # A prepared transaction is settled later, perhaps by another session.
    return Outcome.COMMITTED if statement.control is Control.COMMIT else Outcome.UNKNOWN


def _record_work(attempt: Attempt, statement: Statement, tag: bytes) -> None:
    if statement.kind is Kind.READ:
        attempt.note_read()
    if attempt.writing and could_write(statement):
        attempt.add_write(statement, row_count(tag) if statement.counts_rows else -1)


def _follow_savepoints(s: Context, statement: Statement) -> None:
    transaction = s.transaction
    if statement.control is Control.SAVEPOINT:
        transaction.add_savepoint(statement.name, s.request.number)
        return
    depth = transaction.find_savepoint(statement.name)
    if depth < 0:
        if s.rules.enforcing:
            raise upstream_lost("the server knew a savepoint that the session did not")
    elif statement.control is Control.RELEASE:
        transaction.keep_savepoints(depth)
    else:
        transaction.keep_savepoints(depth + 1)
        savepoint = transaction.savepoints[depth]
        transaction.attempt.keep_writes(savepoint.write_count, savepoint.tagged_rows)
        transaction.attempt.set_result(Result.SUCCEEDED)
        s.portals.restart_after(savepoint.statement_count)
        s.deadlines.end_grace()


def _follow_names(s: Context, statement: Statement) -> None:
    if statement.naming is Naming.PREPARE:
        s.statements.confirm(s.dialect.encode(statement.name), Prepared(statement.body, b""))
    elif statement.naming is Naming.DEALLOCATE:
        s.statements.forget(s.dialect.encode(statement.name))
    elif statement.naming is Naming.DEALLOCATE_ALL:
        s.statements.forget_named()
