"""Keeps the record: statements as they start and complete, and attempts as they end."""

from pgguard.policy.decide.refusal import Rule
from pgguard.policy.decide.standing import Phase, Writing, commits, could_write, ends_transaction
from pgguard.policy.decide.verdicts import note_start
from pgguard.session.evidence import Savepoint
from pgguard.session.names import Prepared
from pgguard.session.record.attempt import Attempt, Outcome, Result
from pgguard.session.record.events import Recovery
from pgguard.session.state import State, upstream_lost
from pgguard.sql.facts import Control, Kind, Naming, Statement
from pgguard.wire.frames import row_count


def list_statement(s: State, statement: Statement) -> None:
    attempt = s.attempt
    if attempt.statement_count == 0:
        attempt.fenced = s.standing.phase is Phase.FENCED
    attempt.add_statement(statement, s.now)
    s.vitals.statements += 1
    s.totals.statements[statement.kind].value += 1


def note_intent(s: State, statement: Statement) -> None:
    """The statement was sent by the client, whether or not it will run."""
    standing = s.standing
    note_start(s.rules, standing, statement)
    if standing.phase is not Phase.FENCED and standing.has_written():
        s.attempt.writing = True
        s.attempt.key = standing.active_key()


def start_statement(s: State, statement: Statement) -> None:
    list_statement(s, statement)
    note_intent(s, statement)
    if statement.changes_dialect:
        s.dialect_changed = s.request.dialect_in_doubt = True
    elif s.dialect_changed and statement.control is not Control.NONE:
        s.request.dialect_in_doubt = True


def complete_statement(s: State, statement: Statement, tag: bytes) -> None:
    """`tag` is the statement's CommandComplete message, or empty if it sent none."""
    standing = s.standing
    if ends_transaction(statement):
        end_attempt(s, _outcome_of(statement, tag))
        s.grace_until = 0.0
    elif statement.control is not Control.NONE:
        _track_savepoints(s, statement)
    else:
        _record_work(s, statement, tag)
    if statement.naming is not Naming.NONE:
        _track_prepared(s, statement)
    standing.complete(statement)
    if statement.standalone and standing.phase is Phase.IDLE:
        end_attempt(s, Outcome.COMMITTED)
        standing.end()


def _outcome_of(statement: Statement, tag: bytes) -> Outcome:
    if not commits(statement) or tag.endswith(b"ROLLBACK\0"):
        return Outcome.ROLLED_BACK
    # A prepared transaction is settled later, perhaps by another session.
    return Outcome.COMMITTED if statement.control is Control.COMMIT else Outcome.UNKNOWN


def _record_work(s: State, statement: Statement, tag: bytes) -> None:
    attempt = s.attempt
    if statement.kind is Kind.READ:
        attempt.has_read = True
    if attempt.writing and could_write(statement):
        attempt.add_write(statement, row_count(tag) if statement.counts_rows else -1)


def _track_savepoints(s: State, statement: Statement) -> None:
    control = statement.control
    savepoints = s.savepoints
    attempt = s.attempt
    if control is Control.BEGIN:
        return
    if control is Control.SAVEPOINT:
        savepoints.append(
            Savepoint(
                statement.name,
                s.request.number,
                attempt.write_count,
                attempt.tagged_rows,
                s.known_evidence,
            )
        )
        return
    index = len(savepoints) - 1
    while index >= 0 and savepoints[index].name != statement.name:
        index -= 1
    if index < 0:
        if s.rules.enforcing:
            raise upstream_lost("the server knew a savepoint that the session did not")
    elif control is Control.RELEASE:
        del savepoints[index:]
    else:
        del savepoints[index + 1 :]
        savepoint = savepoints[index]
        attempt.keep_writes(savepoint.write_count, savepoint.tagged_rows)
        attempt.result = Result.SUCCEEDED
        s.grace_until = 0.0
        if s.known_evidence is not None:
            savepoint.restore(s.known_evidence)


def _track_prepared(s: State, statement: Statement) -> None:
    if statement.naming is Naming.PREPARE:
        s.statements.confirm(s.encode(statement.name), Prepared(statement.body, b""))
    elif statement.naming is Naming.DEALLOCATE:
        s.statements.remove(s.encode(statement.name))
    elif statement.naming is Naming.DEALLOCATE_ALL:
        s.statements.remove_named()


def end_attempt(s: State, outcome: Outcome) -> None:
    """The server's transaction is over."""
    attempt = s.attempt
    s.known_evidence = None
    s.overdue = None
    if s.savepoints:
        s.savepoints.clear()
    if attempt.statement_count == 0 and attempt.result is Result.SUCCEEDED:
        return
    s.attempt = Attempt(attempt.session_id, attempt.number + 1)
    if attempt.original is not None and attempt.rule is Rule.ALREADY_APPLIED:
        outcome = Outcome.ALREADY_APPLIED
    elif outcome is Outcome.ROLLED_BACK and attempt.may_have_committed:
        outcome = Outcome.UNKNOWN
    attempt.outcome = outcome
    if attempt.result is Result.SUCCEEDED and _only_ends(attempt):
        return
    if attempt.writing:
        s.last_writing = attempt
        if outcome is Outcome.COMMITTED:
            s.vitals.rows_changed += attempt.rows_changed()
            s.request.has_committed = True
    publish(s, attempt, s.standing.writing is Writing.CERTAIN)
    if not attempt.fenced:
        s.totals.transactions[outcome].value += 1
        s.totals.transaction_durations.observe(attempt.ended - attempt.started)


def _only_ends(attempt: Attempt) -> bool:
    """A COMMIT or ROLLBACK with no transaction before it is not an attempt at anything."""
    return attempt.statement_count == 1 and ends_transaction(attempt.statements[0])


def publish(s: State, attempt: Attempt, was_write: bool) -> None:
    attempt.ended = s.now
    if attempt.statement_count == 0:
        attempt.started = s.now
    s.agent.remember(attempt)
    if s.rules.budgeted and attempt.result is not Result.SUCCEEDED and _costs_a_retry(attempt):
        s.agent.budget.fail(s.rules, attempt, was_write)
    observer = s.services.observer
    if observer.wants_attempts:
        observer.attempt_ended(s.vitals, attempt)


def _costs_a_retry(attempt: Attempt) -> bool:
    rule = attempt.rule
    if attempt.fenced and rule in (Rule.TRANSACTION_FAILED, Rule.NOTHING_COMMITTED):
        return False  # the failure that these follow from has been counted
    return rule is not Rule.BUDGET_EXHAUSTED and rule is not Rule.ALREADY_APPLIED


def count_refusal(s: State, rule: Rule, statement: Statement | None) -> None:
    counts = s.totals.refusals if s.rules.enforcing else s.totals.observed_refusals
    counts[rule].value += 1
    s.vitals.refusals += 1
    if s.rules.enforcing or s.attempt.rule is None:
        s.attempt.rule = rule
    s.services.observer.refused(s.vitals, rule, statement)


def count_recovery(s: State, result: Recovery) -> None:
    s.totals.recoveries[result].value += 1
    s.vitals.recoveries += 1
    s.services.observer.recovered(s.vitals, result)
