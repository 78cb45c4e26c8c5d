"""Which transaction of pgguard's own, if any, a statement must run in."""

from pgguard.policy.decide.block import Block, Phase, Wrapper
from pgguard.policy.decide.pins import shows_a_pin
from pgguard.policy.decide.rules import Autocommit, Rules
from pgguard.policy.decide.verdicts import (
    autocommit_mode,
    is_exempt_write,
    is_lone_write,
    is_routine,
)
from pgguard.sql.facts import Control, Kind, Setting, Statement


def wrapper_for(rules: Rules, block: Block, statement: Statement, split: bool) -> Wrapper:
    """The wrapper that the statement must run in.

    `split` says that it is one of several in a Query that pgguard sends in pieces, which only a
    wrapper keeps as atomic as Postgres would have.
    """
    current = block.wrapper
    if statement.control is Control.BEGIN:
        # A read-write wrapper becomes the client's transaction, as an implicit one would.
        return Wrapper.NONE if current is Wrapper.READ_ONLY else current
    if statement.shows or statement.control is not Control.NONE:
        return current
    if block.phase is not Phase.IDLE:
        return Wrapper.READ_ONLY if block.phase is Phase.FENCED else current
    if (statement.standalone or statement.inert) and not split:
        # A pin holds only inside a transaction.
        if not (rules.pins and shows_a_pin(statement)):
            return current
    if rules.read_only:
        return Wrapper.READ_ONLY
    mode = autocommit_mode(rules, block)
    wrapped = split or current is not Wrapper.NONE
    keyed = bool(statement.key or block.key)
    if is_lone_write(rules, statement) or is_exempt_write(rules, statement):
        # A procedure may keep its own commits, unless they would end the proof of its settings.
        needs_commit = rules.guards_writes or rules.pins_settings
        is_watched = needs_commit if statement.likely_commits else rules.intervenes
        wrapped = wrapped or keyed or is_watched or is_routine(rules, statement)
        must_not_commit = statement.may_commit and mode is not Autocommit.ALLOW
        return Wrapper.READ_WRITE if wrapped or must_not_commit else Wrapper.NONE
    if mode is Autocommit.REFUSE and not block.has_lone_write and not block.has_exempt_write:
        is_watched = rules.guards_all or rules.interrupts
        if statement.may_write or (is_watched and not split and _is_spared(block, statement)):
            return Wrapper.READ_ONLY
    if current is not Wrapper.NONE:
        return current
    wrapped = wrapped or rules.guards_all or rules.interrupts or rules.pins
    if wrapped or (statement.may_write and (keyed or rules.intervenes)):
        return Wrapper.READ_WRITE
    return Wrapper.NONE


def _is_spared(block: Block, statement: Statement) -> bool:
    """Whether to run a read as read-only just to spare it the guards, or a wait at its commit.

    Not under a local setting, which that wrapper could not hand on to a BEGIN.
    """
    if statement.setting is Setting.LOCAL or block.made_local_setting:
        return False
    return statement.kind is Kind.READ and not statement.locks_rows
