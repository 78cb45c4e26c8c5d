"""Whether a statement may run."""

from typing import Final

from pgguard.policy.decide import wording
from pgguard.policy.decide.block import (
    Block,
    Phase,
    Wrapper,
    Writing,
    commits,
    is_write,
)
from pgguard.policy.decide.refusal import Refusal
from pgguard.policy.decide.rules import Autocommit, Rules
from pgguard.sql.facts import Control, Kind, Statement
from pgguard.sql.remarks import CLAIM_REQUEST, tends_request
from pgguard.sql.settings import ALL

_JOURNAL_SETTINGS: Final = ("pgguard.journal", "pgguard.journal_head")


def judge_text(rules: Rules, block: Block, statement: Statement) -> Refusal | None:
    """The part of a verdict that holds whatever the state of the transaction."""
    if statement.control is Control.ROLLBACK or statement.shows:
        return None
    if statement.key_problem:
        return wording.bad_key(statement.key_problem)
    if statement.key and statement.standalone:
        return wording.key_on_standalone(statement)
    if statement.applies and not rules.asks:
        return wording.nothing_to_apply()
    if statement.routine is not None and statement.routine == CLAIM_REQUEST:
        return wording.proxys_own_call()
    if rules.permissions.unrestricted:
        return None
    return rules.permissions.refusal(statement, block.temporary_names)


def judge(rules: Rules, block: Block, statement: Statement) -> Refusal | None:
    refusal = judge_text(rules, block, statement)
    if refusal is not None or statement.shows:
        return refusal
    if block.phase is Phase.FENCED or block.phase is Phase.FAILED:
        return _judge_after_failure(rules, block, statement)
    if statement.settings and rules.profile.journal and _stops_recording(block, statement):
        return wording.stops_recording()
    return judge_place(rules, block, statement) or judge_key_needed(rules, block, statement)


def judge_place(rules: Rules, block: Block, statement: Statement) -> Refusal | None:
    """Whether it may stand where it does, in a transaction that has not failed or outside any."""
    refusal = None
    if statement.key and statement.control is not Control.ROLLBACK:
        refusal = _judge_key(block, statement)
    if refusal is None and block.phase is Phase.IDLE:
        refusal = _judge_outside_block(rules, block, statement)
    if refusal is not None:
        return refusal
    if block.commit_would_be_phantom and statement.control is Control.COMMIT:
        if rules.refuses_phantoms:
            return wording.phantom_transaction()
    if statement.two_phase and (statement.key or block.active_key()):
        return wording.two_phase()
    return None


def judge_key_needed(rules: Rules, block: Block, statement: Statement) -> Refusal | None:
    needs_key = rules.require_key and is_write(statement) and not statement.standalone
    if needs_key and not statement.key and not block.active_key():
        return None if rules.is_exempt(statement) else wording.key_required()
    return None


def _stops_recording(block: Block, statement: Statement) -> bool:
    """RESET ALL is harmless ahead of the first write. What no text shows is caught at COMMIT."""
    if ALL in statement.settings and block.writing is Writing.CERTAIN:
        return True
    return any(name in _JOURNAL_SETTINGS for name in statement.settings)


def _judge_after_failure(rules: Rules, block: Block, statement: Statement) -> Refusal | None:
    if commits(statement):
        raises = block.has_written() and rules.failed_commit_raises
        return wording.nothing_committed() if raises else None
    # While the server's own transaction is aborted, the server does the refusing.
    if block.phase is Phase.FAILED or statement.control is Control.ROLLBACK:
        return None
    if statement.control is Control.BEGIN:
        if not block.has_written() and not block.scoped:
            return None
    elif statement.kind is Kind.READ:
        return None if block.fence_admits_reads else wording.fenced_read(block.scoped)
    return wording.fenced(statement.command)


def _judge_key(block: Block, statement: Statement) -> Refusal | None:
    if statement.key == block.active_key():
        return None
    if block.has_written():
        return wording.bad_key("it came after the transaction's first write")
    if block.key:
        return wording.bad_key("the transaction already has another key")
    if block.phase is Phase.IDLE and statement.kind is Kind.SESSION:
        return wording.bad_key("no transaction is open, so it would be forgotten at once")
    return None


def _judge_outside_block(rules: Rules, block: Block, statement: Statement) -> Refusal | None:
    lone_write = is_lone_write(rules, statement)
    if block.wrapper is not Wrapper.NONE and _needs_block(statement):
        return wording.needs_block(statement)
    if block.wrapper is Wrapper.READ_ONLY and block.made_local_setting:
        # The wrapper would end here, and take the setting with it.
        if lone_write or is_exempt_write(rules, statement) or statement.control is Control.BEGIN:
            return wording.setting_before_begin()
    mode = autocommit_mode(rules, block)
    # Behind a write, a read cannot be run read-only, so one that might write counts as a second.
    follows_write = block.has_lone_write or block.has_exempt_write
    rides_along = follows_write and statement.may_write and mode is Autocommit.REFUSE
    if not lone_write and not rides_along:
        return None
    if mode is Autocommit.ALLOW:
        return None
    if block.has_lone_write or not lone_write:
        return wording.multi_statement_write(rules.require_key)
    if mode is Autocommit.SINGLE:
        return None
    if not statement.key and (block.session_key or not is_routine(rules, statement)):
        return wording.write_outside_transaction(statement, rules.require_key)
    # The read-only wrapper would end here, with any local setting that a function made in it.
    if block.writing is Writing.BLOCKED:
        return wording.multi_statement_write(rules.require_key)
    return None


def _needs_block(statement: Statement) -> bool:
    """Postgres rejects these outside BEGIN, and a wrapper must not make them work."""
    control = statement.control
    if control is Control.NONE or control is Control.BEGIN:
        return False
    return statement.chain or not (control is Control.COMMIT or control is Control.ROLLBACK)


def autocommit_mode(rules: Rules, block: Block) -> Autocommit:
    # A key in the DSN names one explicit transaction, so nothing may be written beside it.
    return Autocommit.REFUSE if block.session_key else rules.autocommit


def is_routine(rules: Rules, statement: Statement) -> bool:
    if rules.asks and tends_request(statement):
        return True
    return rules.has_routines and rules.permissions.is_routine(statement)


def is_lone_write(rules: Rules, statement: Statement) -> bool:
    """Whether the statement, sent outside BEGIN, counts as its request's write."""
    if statement.standalone:
        return False
    if is_write(statement):
        return bool(statement.key) or not rules.is_exempt(statement)
    return statement.may_write and (bool(statement.key) or is_routine(rules, statement))


def is_exempt_write(rules: Rules, statement: Statement) -> bool:
    return rules.exempts and is_write(statement) and rules.is_exempt(statement)


def note_attempt(rules: Rules, block: Block, statement: Statement) -> None:
    is_lone = block.phase is Phase.IDLE and is_lone_write(rules, statement)
    block.attempt(statement, rules.read_only, is_lone)
    if block.phase is Phase.IDLE and is_exempt_write(rules, statement):
        block.count_exempt_write()
    temporary = statement.temporary
    if temporary is not None and temporary.relation and rules.admits_temporary:
        block.name_temporary(temporary.relation)
