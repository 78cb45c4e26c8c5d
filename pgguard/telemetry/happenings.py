"""Refusals, recoveries and rejected logins, counted by agent and rule."""

from collections import Counter
from typing import Final, NamedTuple

from pgguard.policy.decide.refusal import Rule
from pgguard.session.record.attempt import Attempt
from pgguard.sql.facts import Kind, Statement

MAX_TOTALS: Final = 200
MAX_WORDINGS: Final = 5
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


class Count:
    def __init__(self, now: float) -> None:
        self.first = self.last = now
        self.count = 0

    def add(self, now: float) -> None:
        self.count += 1
        self.last = now


class Wording(Count):
    """The repeats of one statement."""

    def __init__(self, what: What, now: float) -> None:
        super().__init__(now)
        self.what = what
        self.is_first_cause = False
        # Of the latest:
        self.session: str | None = None
        self.rows: int | None = None


class Total(Count):
    """All of one agent's events under one rule, with the latest wordings as examples."""

    def __init__(self, who: Who, what: What, now: float) -> None:
        super().__init__(now)
        self.who = who
        self.type = what.type
        self.name = what.name
        self.wordings: dict[What, Wording] = {}  # the latest last

    def wording(self, what: What, now: float) -> Wording:
        wordings = self.wordings
        found = wordings[what] = wordings.pop(what) if what in wordings else Wording(what, now)
        if len(wordings) > MAX_WORDINGS:
            del wordings[min(wordings.values(), key=lambda each: each.is_first_cause).what]
        return found


class Happenings:
    def __init__(self) -> None:
        self._agents: dict[Who, dict[tuple[str, str], Total]] = {}
        self._by_user: Counter[str] = Counter()

    def add(
        self, who: Who, what: What, now: float, session: str | None = None, rows: int | None = None
    ) -> None:
        totals = self._agents.setdefault(who, {})
        is_fresh = all(now - each.last > EPISODE_SECONDS for each in totals.values())
        total = totals.get((what.type, what.name))
        if total is None:
            total = totals[what.type, what.name] = Total(who, what, now)
            self._by_user[who.user] += 1
        total.add(now)
        wording = total.wording(what, now)
        wording.add(now)
        wording.session, wording.rows = session, rows
        if is_fresh:
            for each in totals.values():
                for other in each.wordings.values():
                    other.is_first_cause = other is wording
        if total.count == 1 and self._by_user.total() > MAX_TOTALS:
            self._make_room(total)

    def largest_first(self) -> list[Total]:
        """Recoveries come last, since most only echo a refusal or an error."""
        totals = [total for totals in self._agents.values() for total in totals.values()]
        return sorted(totals, key=lambda each: (each.type == "recovery", -each.count, -each.last))

    def _make_room(self, newest: Total) -> None:
        """The role that has most gives up its smallest: a client can take any number of names."""
        [(user, _)] = self._by_user.most_common(1)
        own = [totals for who, totals in self._agents.items() if who.user == user]
        smallest = min(
            (total for totals in own for total in totals.values()),
            key=lambda each: (each is newest, each.count, each.last),
        )
        totals = self._agents[smallest.who]
        del totals[smallest.type, smallest.name]
        if not totals:
            del self._agents[smallest.who]
        self._by_user -= Counter([user])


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
