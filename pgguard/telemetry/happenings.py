"""Refusals, recoveries and rejected logins, with repeats counted rather than listed."""

from collections import Counter
from typing import Final, NamedTuple

from pgguard.policy.decide.refusal import Rule
from pgguard.session.record.attempt import Attempt
from pgguard.sql.facts import Kind, Statement

MAX_GROUPS: Final = 200
MAX_GROUPS_PER_AGENT: Final = 10
MAX_WRITES_SHOWN: Final = 3
EPISODE_SECONDS: Final = 600.0  # after so long a calm, an agent's next trouble is a first cause
_ABOUT_THE_WORK: Final = (Kind.TRANSACTION, Kind.SESSION)


class Who(NamedTuple):
    user: str
    database: str
    application_name: str
    address: str


class What(NamedTuple):
    type: str  # refusal, observed_refusal, recovery or rejected_login
    name: str  # the rule, the recovery's result or the rejection's reason
    sql: str | None = None
    writes: tuple[str, ...] = ()
    check: str | None = None


class Group:
    def __init__(self, who: Who, what: What, now: float) -> None:
        self.who = who
        self.what = what
        self.first = self.last = now
        self.count = 0
        self.is_first_cause = False
        # Of the latest:
        self.session: str | None = None
        self.rows: int | None = None


class Happenings:
    def __init__(self) -> None:
        # Both levels are in order of their latest happening.
        self._agents: dict[Who, dict[What, Group]] = {}
        self._by_user: Counter[str] = Counter()

    def add(
        self, who: Who, what: What, now: float, session: str | None = None, rows: int | None = None
    ) -> None:
        groups = self._agents[who] = self._agents.pop(who, {})
        is_fresh = not groups or now - next(reversed(groups.values())).last > EPISODE_SECONDS
        group = groups[what] = groups.pop(what) if what in groups else Group(who, what, now)
        if is_fresh:
            for other in groups.values():
                other.is_first_cause = other is group
        if not group.count:
            self._by_user[who.user] += 1
        group.count += 1
        group.last, group.session, group.rows = now, session, rows
        if len(groups) > MAX_GROUPS_PER_AGENT:
            self._drop_from(who)
        elif group.count == 1 and self._by_user.total() > MAX_GROUPS:
            # The role that has most gives way, since a client can take any number of names.
            [(user, _)] = self._by_user.most_common(1)
            own = [each for each in self._agents if each.user == user]
            self._drop_from(max(own, key=lambda each: len(self._agents[each])))

    def newest_first(self) -> list[Group]:
        groups = [group for groups in self._agents.values() for group in groups.values()]
        return sorted(groups, key=lambda group: -group.last)

    def _drop_from(self, who: Who) -> None:
        groups = self._agents[who]
        del groups[min(groups.values(), key=lambda group: group.is_first_cause).what]
        if not groups:
            del self._agents[who]
        self._by_user[who.user] -= 1
        if not self._by_user[who.user]:
            del self._by_user[who.user]


def refusal(
    kind: str, rule: Rule, statement: Statement | None, attempt: Attempt
) -> tuple[What, int | None]:
    """A COMMIT says nothing by itself, so the writes come with it. Also gives the rows changed."""
    writes: tuple[str, ...] = ()
    if statement is None or statement.kind in _ABOUT_THE_WORK:
        texts = dict.fromkeys(write.statement.redacted for write in attempt.writes)
        writes = tuple(texts)[:MAX_WRITES_SHOWN]
    failed = [name for name, passed in (attempt.checks or {}).items() if not passed]
    sql = None if statement is None else statement.redacted
    rows = attempt.rows_changed() if writes or rule is Rule.TOO_MANY_ROWS else None
    return What(kind, rule.value, sql, writes, failed[0] if failed else None), rows
