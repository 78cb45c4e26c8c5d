"""Every rule that traffic breaks, as far as can be told with no statement of pgguard's own.

Enforcement stops at the first. Observe mode and `policy replay` want them all.
"""

from collections.abc import Iterator

from pgguard.policy.decide import wording
from pgguard.policy.decide.block import Block
from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.policy.decide.rules import Rules
from pgguard.policy.decide.verdicts import judge_key_needed, judge_place
from pgguard.policy.file.model import Profile
from pgguard.sql.facts import Statement

Breach = tuple[Refusal, Statement | None]


def further_breaches(
    rules: Rules, block: Block, statement: Statement, first: Rule
) -> list[Refusal]:
    """The other rules that a refused statement breaks."""
    found = rules.permissions.refusals(statement, block.temporary_names)
    found += [judge_place(rules, block, statement), judge_key_needed(rules, block, statement)]
    by_rule = {each.rule: each for each in reversed(found) if each is not None}
    if first is Rule.MULTI_STATEMENT_WRITE:
        by_rule.pop(Rule.WRITE_OUTSIDE_TRANSACTION, None)
    return [refusal for rule, refusal in by_rule.items() if rule is not first]


def breaches_of_limits(
    profile: Profile, returned: int, statement: float, pause: float, duration: float
) -> Iterator[Breach]:
    if profile.max_rows_returned and returned > profile.max_rows_returned:
        yield wording.too_many_rows_returned(profile.max_rows_returned), None
    for what, seconds, limit in (
        ("This statement ran", statement, profile.statement_timeout),
        ("This transaction sat idle", pause, profile.idle_in_transaction_timeout),
        ("This transaction was open", duration, profile.transaction_timeout),
    ):
        if limit and seconds > limit:
            yield wording.timeout(what, limit, ""), None


def table_of(refusal: Refusal, statement: Statement | None) -> str:
    """The table that a breach is about, if any."""
    names = () if statement is None else statement.targets or statement.tables
    return refusal.table or (str(names[0]) if names else "")
