"""What a policy would have refused of the traffic in audit logs, by the proxy's own plans."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Final

from pgguard.evidence.from_text import sharing_rows
from pgguard.policy.commit.verdict import foresee
from pgguard.policy.decide.block import Block, could_write
from pgguard.policy.decide.breaches import Breach, breaches_of_limits, table_of
from pgguard.policy.decide.plan import QueryPlan
from pgguard.policy.decide.refusal import Rule
from pgguard.policy.decide.rules import Rules
from pgguard.policy.file.model import Policy, file_key
from pgguard.policy.review.traffic import Agent, Seen, Shape
from pgguard.sql.facts import Control

MAX_GROUPS: Final = 10_000
MAX_TABLES_NAMED: Final = 20
NO_PROFILE: Final = "no_profile"
_CACHED: Final = 4096
_OTHERS: Final = Agent("(others)", "", "")
# What only a live session can tell.
_UNJUDGED: Final = (
    "checks",
    "mask",
    "duplicate_window",
    "retry_attempts",
    "retry_elapsed",
    "max_bytes_returned",
    "lock_timeout",
    "approve_above_rows_per_hour",
)

Finding = tuple[str, str, str]  # a rule, a table and the reason


@dataclass
class Group:
    """The attempts of one agent that break one rule."""

    rule: str
    user: str
    database: str
    application_name: str
    reason: str  # of the first
    example: list[str]
    attempts: int = 0
    tables: list[str] = field(default_factory=list)


class Replay:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._compiled = {profile.name: Rules(profile) for profile in policy.profiles}
        self._rules_for = lru_cache(_CACHED)(self._match)
        self._groups: dict[tuple[str, Agent], Group] = {}
        self._used: set[str] = set()
        self.refused = 0

    def play(self, traffic: Iterable[Seen]) -> None:
        for seen in traffic:
            breaches = list(self._judge(seen))
            self.refused += bool(breaches)
            for rule in dict.fromkeys(breach[0] for breach in breaches):
                self._count(seen, [breach for breach in breaches if breach[0] == rule])

    def groups(self) -> list[Group]:
        return sorted(self._groups.values(), key=lambda group: (group.rule, -group.attempts))

    def unjudged(self) -> list[str]:
        """The keys in use that a log cannot be held against."""
        profiles = [self._compiled[name].profile for name in self._used]
        keys = [k for k in _UNJUDGED if any(getattr(p, k) for p in profiles)]
        return [file_key(key) for key in keys]

    def _match(self, agent: Agent) -> Rules | None:
        profile = self._policy.match(agent.user, agent.database)
        if profile is not None:
            self._used.add(profile.name)
        return None if profile is None else self._compiled[profile.name]

    def _judge(self, seen: Seen) -> Iterator[Finding]:
        rules = self._rules_for(seen.agent)
        if rules is None:
            yield NO_PROFILE, "", "No profile matches this login."
            return
        # Of a refused request only the culprit is logged, without the BEGIN before it.
        lone = not seen.rules.isdisjoint(("write_outside_transaction", "multi_statement_write"))
        is_open = seen.in_transaction or (seen.result == "refused" and not lone)
        refusals = list(_breaches_of_text(rules, seen.shape, is_open, seen.has_key))
        if Rule.PHANTOM_TRANSACTION.value in seen.rules and rules.refuses_phantoms:
            yield Rule.PHANTOM_TRANSACTION.value, "", "Its tool committed an open BEGIN."
        sizes = seen.sizes
        if seen.outcome == "committed":
            runs = sharing_rows(seen.shape.statements, [], sizes.rows_written)
            refusals += [(each.refusal, each.statement) for each in foresee(rules, runs)]
        refusals += breaches_of_limits(
            rules.profile,
            sizes.largest_result,
            sizes.longest_statement_ms / 1000,
            sizes.longest_pause_ms / 1000,
            seen.seconds,
        )
        for refusal, statement in refusals:
            yield refusal.rule.value, table_of(refusal, statement), refusal.happened

    def _count(self, seen: Seen, breaches: list[Finding]) -> None:
        rule, _, reason = breaches[0]
        agent = seen.agent
        if (rule, agent) not in self._groups and len(self._groups) >= MAX_GROUPS:
            agent = _OTHERS
        if (rule, agent) not in self._groups:
            who = (agent.user, agent.database, agent.application_name)
            self._groups[rule, agent] = Group(rule, *who, reason, seen.sql)
        group = self._groups[rule, agent]
        group.attempts += 1
        for _, table, _ in breaches:
            if table and table not in group.tables and len(group.tables) < MAX_TABLES_NAMED:
                group.tables.append(table)


@lru_cache(maxsize=_CACHED)
def _breaches_of_text(rules: Rules, shape: Shape, is_open: bool, has_key: bool) -> list[Breach]:
    statements = shape.statements
    block = Block()
    if is_open:
        block.assume_open()
    if has_key and not any(each.key for each in statements):
        # It came from the DSN, or the log is from a release that did not say where.
        takes_key = [each.control is Control.BEGIN or could_write(each) for each in statements]
        at = takes_key.index(True) if any(takes_key) else -1
        statements = tuple(
            replace(e, key="key") if n == at else e for n, e in enumerate(statements)
        )
    # Where each request ended is not logged, and a phantom depends on that.
    query = QueryPlan(rules, block, statements, False)
    while query.advance():
        pass
    return [each for each in query.breaches() if each[0].rule is not Rule.PHANTOM_TRANSACTION]
