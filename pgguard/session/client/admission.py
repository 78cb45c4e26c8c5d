"""Carries out a statement's plan, in either protocol: all that happens before it is sent."""

from typing import Final

from pgguard.policy.decide import wording
from pgguard.policy.decide.block import (
    Phase,
    Wrapper,
    commits,
    could_write,
    ends_transaction,
    runs_a_query,
)
from pgguard.policy.decide.plan import FORWARD, Plan, Route, plan_statement
from pgguard.policy.decide.refusal import Refusal
from pgguard.session.context import Context
from pgguard.session.guards.guard_set import GuardSet
from pgguard.session.state.flow import Aborted, Steps
from pgguard.session.state.internal import Exchange, InternalQuery
from pgguard.session.state.names import MAX_NAMES
from pgguard.session.state.queue import Run
from pgguard.session.state.sources import Source
from pgguard.session.transaction import abort, lifecycle, pins, read_savepoint, runner
from pgguard.session.transaction.commit import clear_for_commit
from pgguard.session.transaction.waiting import drain, settle
from pgguard.session.transaction.wrappers import set_wrapper
from pgguard.sql.facts import Control, Kind, Naming, Statement
from pgguard.wire import errors

MAX_SAVEPOINTS: Final = 100_000
# What Postgres would have said, had a wrapper not been open.
_NO_TRANSACTION: Final = errors.warning(b"25P01", b"there is no transaction in progress")


def decide(s: Context, statement: Statement, split: bool) -> Plan:
    """The plan, within the session's limits. Observe mode counts its refusal and forwards."""
    plan = plan_statement(s.rules, s.block, statement, split)
    refusal = past_limits(s, statement)
    if refusal is not None:
        plan = Plan(plan.route, plan.wrapper, refusal, tuple(plan.refusals()))
    if s.rules.enforcing:
        return plan
    for each in plan.refusals():
        abort.observe(s, each, statement)
    return FORWARD


def past_limits(s: Context, statement: Statement) -> Refusal | None:
    """The refusals that depend on what the agent and the session have used up."""
    control = statement.control
    if control is Control.SAVEPOINT and len(s.transaction.savepoints) >= MAX_SAVEPOINTS:
        return wording.too_many("savepoints", MAX_SAVEPOINTS, "RELEASE each one after its use.")
    if statement.naming is Naming.PREPARE and s.statements.is_full():
        return too_many_names()
    if s.record.requires_audit and unaudited(s, (statement,)) is not None:
        return wording.audit_unavailable()
    if not s.rules.budgeted or control is Control.ROLLBACK or statement.shows:
        return None
    # Work that is under way may finish, unless each of its reads is an attempt of its own.
    attempt = s.transaction.attempt
    starts_attempt = attempt.statement_count == 0 and not commits(statement)
    if s.rules.exempts:
        # Only a later statement can show that a transaction is not a framework's own.
        if control is not Control.NONE or statement.inert or s.rules.is_exempt(statement):
            return None
        starts_attempt = not attempt.has_own_work
    budget = s.record.budget()
    if not budget.failures:
        return None
    refusal = None
    if starts_attempt or (s.rules.saves_reads and statement.kind is Kind.READ):
        refusal = budget.refusal(s.clock.now)
    return refusal or budget.write_refusal(statement, attempt, s.clock.now)


def unaudited(s: Context, statements: tuple[Statement, ...]) -> Statement | None:
    """The first that would write, or commit a write, while the required audit log is failing."""
    if not s.services.observer.audit_is_behind():
        return None
    has_written = s.block.phase is Phase.OPEN and s.transaction.attempt.writing
    for statement in statements:
        if could_write(statement) or (has_written and commits(statement)):
            return statement
        has_written = has_written and not ends_transaction(statement)
    return None


def too_many_names() -> Refusal:
    remedy = "Close or DEALLOCATE those that are no longer needed, or reconnect."
    return wording.too_many("prepared statements or portals", MAX_NAMES, remedy)


def is_direct(s: Context, plan: Plan) -> bool:
    """Whether the statement can be sent with no call of `admit`."""
    return plan is FORWARD and not s.rules.saves_reads and not s.request.cancelled


def enter_transaction(s: Context, statement: Statement, wrapper: Wrapper) -> Steps:
    """Put the server in the transaction that the statement must be planned and run in."""
    block = s.block
    read_savepoint.release_if_shared(s)
    if wrapper is not block.wrapper:
        yield from set_wrapper(s, wrapper)
    if block.is_writable() and runs_a_query(statement):
        guards = s.transaction.guards or (yield from runner.begin_guards(s, statement))
        if not guards.work.has_run_a_query and statement.control is Control.NONE:
            guards.work.note_query()
            runner.send(s, guards.before_first_query())
    if block.phase is Phase.FENCED and statement.kind is Kind.READ:
        s.fence.admit(statement)


def _has_entered(s: Context, wrapper: Wrapper) -> bool:
    """Whether `enter_transaction` would find nothing left to do."""
    guards = s.transaction.guards
    if guards is None or not guards.work.has_run_a_query or s.request.has_read_savepoint:
        return False
    return wrapper is s.block.wrapper and s.block.phase is not Phase.FENCED


def admit(
    s: Context, statement: Statement, plan: Plan, identity: bytes, source: Source | None
) -> Steps:
    """Refuse the statement, or send all that must reach the server just ahead of it."""
    s.transaction.set_follow_up(None)
    if plan.refusal is not None:
        yield from abort.refuse(s, plan.refusal, statement)
    if s.request.cancelled:
        yield from abort.honour_cancel(s)
    if plan.route is Route.GUARD:
        if not _has_entered(s, plan.wrapper):
            yield from enter_transaction(s, statement, plan.wrapper)
        if s.rules.pins:
            yield from pins.before(s, statement)
        if ends_transaction(statement):
            yield from _before_end(s, statement)
        elif (guards := s.transaction.guards) is not None and s.block.is_writable():
            yield from runner.run(s, _show_guards(s, guards, statement, identity, source))
    if s.request.cancelled and not commits(statement):
        yield from abort.honour_cancel(s)
    if s.request.failure is not None:
        raise Aborted
    if s.rules.saves_reads:
        read_savepoint.before(s, statement)


def _before_end(s: Context, statement: Statement) -> Steps:
    wrapped = s.block.wrapper is not Wrapper.NONE
    if wrapped:
        yield from settle(s)
        s.outbox.send(_NO_TRANSACTION)
    if commits(statement) and (wrapped or s.block.phase is Phase.OPEN):
        s.block.take_remarks(statement)
        yield from clear_for_commit(s)
        if statement.chain and s.transaction.ends_read_only:  # which the next would inherit
            s.transaction.set_follow_up([InternalQuery(b"SET TRANSACTION READ WRITE")])


def _show_guards(
    s: Context, guards: GuardSet, statement: Statement, identity: bytes, source: Source | None
) -> Exchange:
    follow_up = yield from guards.before_statement(statement, identity)
    s.transaction.set_follow_up(follow_up or None)
    if source is not None and guards.sees_as_write(statement):
        guards.on_source(source, s.sources.text_of(statement.origin))


def launch(s: Context, statement: Statement, run: Run) -> None:
    """The statement is being sent now, by itself. Says whether the next must wait for its reply."""
    opens = opens_afresh(s, statement)
    lifecycle.start_statement(s, statement)
    if opens:
        # If it fails after all, the server skips what follows, and is idle.
        s.block.complete(statement)
        run.account()
    elif _changes_later_plans(statement):
        s.request.set_must_wait(True)


def _changes_later_plans(statement: Statement) -> bool:
    moves_transaction = statement.control is not Control.NONE or statement.standalone
    return moves_transaction or statement.naming is not Naming.NONE


def opens_afresh(s: Context, statement: Statement) -> bool:
    if statement.control is not Control.BEGIN:
        return False
    return s.block.is_autocommit() and s.transaction.attempt.statement_count == 0


def needs_follow_up(s: Context, statement: Statement) -> bool:
    """Whether `after_sending` must run before any other statement is sent."""
    is_special = statement.copies_in or statement.control is Control.ROLLBACK_TO
    return is_special or s.transaction.follow_up is not None


def after_sending(s: Context, statement: Statement) -> Steps:
    transaction = s.transaction
    if statement.copies_in:
        yield from drain(s)
    elif statement.control is not Control.ROLLBACK_TO:
        runner.send(s, transaction.follow_up or [])
    elif (depth := transaction.find_savepoint(statement.name)) >= 0:
        runner.send(s, transaction.return_guards_to(transaction.savepoints[depth]))
    transaction.set_follow_up(None)
