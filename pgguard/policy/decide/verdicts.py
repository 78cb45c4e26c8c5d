"""The decisions: whether a statement may run, and what it must be wrapped in."""

from pgguard.policy.decide import wording
from pgguard.policy.decide.refusal import Refusal
from pgguard.policy.decide.rules import Autocommit, Rules
from pgguard.policy.decide.standing import (
    Phase,
    Standing,
    Wrapper,
    Writing,
    commits,
    is_write,
)
from pgguard.sql.facts import Control, Kind, Setting, Statement


def judge_text(rules: Rules, statement: Statement) -> Refusal | None:
    """The part of a verdict that holds wherever the statement is sent."""
    if statement.control is Control.ROLLBACK or statement.shows:
        return None
    if statement.key_problem:
        return wording.bad_key(statement.key_problem)
    if statement.key and statement.standalone:
        return wording.key_on_standalone(statement)
    if rules.permissions.unrestricted:
        return None
    return rules.permissions.refusal(statement)


def judge(rules: Rules, standing: Standing, statement: Statement) -> Refusal | None:
    refusal = judge_text(rules, statement)
    if refusal is not None or statement.shows:
        return refusal
    phase = standing.phase
    if phase is Phase.FENCED or phase is Phase.FAILED:
        return _judge_after_failure(rules, standing, statement)
    if statement.key and statement.control is not Control.ROLLBACK:
        refusal = _judge_key(standing, statement)
    if refusal is None and phase is Phase.IDLE:
        refusal = _judge_outside_block(rules, standing, statement)
    if refusal is not None:
        return refusal
    if standing.after_redundant_begin and statement.control is Control.COMMIT:
        return wording.phantom_transaction()
    if statement.two_phase and (statement.key or standing.active_key()):
        return wording.two_phase()
    needs_key = rules.require_key and is_write(statement) and not statement.standalone
    if needs_key and not statement.key and not standing.active_key():
        return wording.key_required()
    return None


def _judge_after_failure(rules: Rules, standing: Standing, statement: Statement) -> Refusal | None:
    if commits(statement):
        raises = standing.has_written() and rules.failed_commit_raises
        return wording.nothing_committed() if raises else None
    # While the server's own transaction is aborted, the server does the refusing.
    if standing.phase is Phase.FAILED or statement.control is Control.ROLLBACK:
        return None
    if statement.control is Control.BEGIN:
        if not standing.has_written() and not standing.scoped:
            return None
    elif statement.kind is Kind.READ:
        return None if standing.fence_admits_reads else wording.fenced_read(standing.scoped)
    return wording.fenced(statement.command)


def _judge_key(standing: Standing, statement: Statement) -> Refusal | None:
    if statement.key == standing.active_key():
        return None
    if standing.has_written():
        return wording.bad_key("it came after the transaction's first write")
    if standing.key:
        return wording.bad_key("the transaction already has another key")
    if standing.phase is Phase.IDLE and statement.kind is Kind.SESSION:
        return wording.bad_key("no transaction is open, so it would be forgotten at once")
    return None


def _judge_outside_block(rules: Rules, standing: Standing, statement: Statement) -> Refusal | None:
    lone_write = is_lone_write(rules, statement)
    if standing.wrapper is not Wrapper.NONE and _needs_block(statement):
        return wording.needs_block(statement)
    if standing.wrapper is Wrapper.READ_ONLY and standing.made_local_setting:
        # The wrapper would end here, and take the setting with it.
        if lone_write or statement.control is Control.BEGIN:
            return wording.setting_before_begin()
    mode = _autocommit(rules, standing)
    # Behind a write, a read cannot be run read-only, so one that might write counts as a second.
    rides_along = standing.has_lone_write and statement.may_write and mode is Autocommit.REFUSE
    if not lone_write and not rides_along:
        return None
    if mode is Autocommit.ALLOW:
        return None
    if standing.has_lone_write:
        return wording.multi_statement_write(rules.require_key)
    if mode is Autocommit.SINGLE:
        return None
    if not statement.key and (standing.session_key or not _is_routine(rules, statement)):
        return wording.write_outside_transaction(statement, rules.require_key)
    # The read-only wrapper would end here, with any local setting that a function made in it.
    if standing.writing is Writing.BLOCKED:
        return wording.multi_statement_write(rules.require_key)
    return None


def _needs_block(statement: Statement) -> bool:
    """Postgres rejects these outside BEGIN, and a wrapper must not make them work."""
    control = statement.control
    if control is Control.NONE or control is Control.BEGIN:
        return False
    return statement.chain or not (control is Control.COMMIT or control is Control.ROLLBACK)


def _autocommit(rules: Rules, standing: Standing) -> Autocommit:
    # A key in the DSN names one explicit transaction, so nothing may be written beside it.
    return Autocommit.REFUSE if standing.session_key else rules.autocommit


def _is_routine(rules: Rules, statement: Statement) -> bool:
    return rules.has_routines and rules.permissions.is_routine(statement)


def is_lone_write(rules: Rules, statement: Statement) -> bool:
    """Whether the statement, sent outside BEGIN, counts as its request's write."""
    if statement.standalone:
        return False
    if is_write(statement):
        return True
    return statement.may_write and (bool(statement.key) or _is_routine(rules, statement))


def wrapper_for(rules: Rules, standing: Standing, statement: Statement, split: bool) -> Wrapper:
    """The wrapper that the statement must run in.

    `split` says that it is one of several in a Query that pgguard sends in pieces, which only a
    wrapper keeps as atomic as Postgres would have.
    """
    current = standing.wrapper
    if statement.control is Control.BEGIN:
        # A read-write wrapper becomes the client's transaction, as an implicit one would.
        return Wrapper.NONE if current is Wrapper.READ_ONLY else current
    if statement.shows or statement.control is not Control.NONE:
        return current
    if standing.phase is not Phase.IDLE:
        return Wrapper.READ_ONLY if standing.phase is Phase.FENCED else current
    if (statement.standalone or statement.inert) and not split:
        return current
    if rules.read_only:
        return Wrapper.READ_ONLY
    mode = _autocommit(rules, standing)
    wrapped = split or current is not Wrapper.NONE
    keyed = bool(statement.key or standing.key)
    if is_lone_write(rules, statement):
        wrapped = wrapped or keyed or rules.intervenes or _is_routine(rules, statement)
        must_not_commit = statement.may_commit and mode is not Autocommit.ALLOW
        return Wrapper.READ_WRITE if wrapped or must_not_commit else Wrapper.NONE
    if mode is Autocommit.REFUSE and not standing.has_lone_write:
        if statement.may_write or (rules.surveys and not split and _is_spared(standing, statement)):
            return Wrapper.READ_ONLY
    if current is not Wrapper.NONE:
        return current
    wrapped = wrapped or rules.surveys or rules.interrupts
    if wrapped or (statement.may_write and (keyed or rules.intervenes)):
        return Wrapper.READ_WRITE
    return Wrapper.NONE


def _is_spared(standing: Standing, statement: Statement) -> bool:
    """Whether to run a read as read-only just to spare it the survey of what it changed.

    Not under a local setting, which that wrapper could not hand on to a BEGIN.
    """
    if statement.setting is Setting.LOCAL or standing.made_local_setting:
        return False
    return statement.kind is Kind.READ and not statement.locks_rows


def needs_steps(rules: Rules, standing: Standing, statement: Statement) -> bool:
    """Whether pgguard may have to send or answer something itself before this statement."""
    if not rules.enforcing:
        return False
    if rules.intervenes or statement.shows or statement.key or standing.active_key():
        return True
    if standing.phase is Phase.FENCED or standing.wrapper is not Wrapper.NONE:
        return True
    if standing.writing is Writing.POSSIBLE and commits(statement):
        return True
    if standing.phase is not Phase.IDLE or (statement.plain and statement.kind is Kind.READ):
        return False  # the common cases, which only the rules above would wrap
    return wrapper_for(rules, standing, statement, False) is not Wrapper.NONE


def note_start(rules: Rules, standing: Standing, statement: Statement) -> None:
    if standing.phase is Phase.IDLE and is_lone_write(rules, statement):
        standing.has_lone_write = True
    standing.attempt(statement, rules.read_only)
