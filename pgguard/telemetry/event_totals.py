"""Refusals, recoveries and rejected logins, counted by agent and rule."""

from collections import Counter
from typing import Final, NamedTuple

from pgguard.policy.decide.refusal import Rule
from pgguard.session.record.attempt import Attempt
from pgguard.sql.facts import Kind, Statement

MAX_TOTALS: Final = 200
MAX_EXAMPLES: Final = 5
MAX_WRITES_SHOWN: Final = 3
EPISODE_SECONDS: Final = 600.0  # after so long a calm, an agent's next trouble is a first cause
_ABOUT_THE_WORK: Final = (Kind.TRANSACTION, Kind.SESSION)


class Client(NamedTuple):
    user: str
    database: str
    application_name: str
    address: str


class EventDetails(NamedTuple):
    type: str  # refusal, observed_refusal, recovery or rejected_login
    name: str  # the rule, the recovery's result or the rejection's reason
    sql: str | None = None
    writes: tuple[str, ...] = ()
    check: str | None = None


class Occurrences:
    def __init__(self, now: float) -> None:
        self.first = self.last = now
        self.count = 0

    def add(self, now: float) -> None:
        self.count += 1
        self.last = now


class Example(Occurrences):
    """The repeats of one statement."""

    def __init__(self, what: EventDetails, now: float) -> None:
        super().__init__(now)
        self.what = what
        self.is_first_cause = False
        # Of the latest:
        self.session: str | None = None
        self.rows: int | None = None


class EventTotal(Occurrences):
    """All of one agent's events under one rule, with its latest statements as examples."""

    def __init__(self, who: Client, what: EventDetails, now: float) -> None:
        super().__init__(now)
        self.who = who
        self.type = what.type
        self.name = what.name
        self.examples: dict[EventDetails, Example] = {}  # the latest last

    def example(self, what: EventDetails, now: float) -> Example:
        examples = self.examples
        found = examples[what] = examples.pop(what) if what in examples else Example(what, now)
        if len(examples) > MAX_EXAMPLES:
            del examples[min(examples.values(), key=lambda each: each.is_first_cause).what]
        return found


class EventTotals:
    def __init__(self) -> None:
        self._agents: dict[Client, dict[tuple[str, str], EventTotal]] = {}
        self._by_user: Counter[str] = Counter()

    def add(
        self,
        who: Client,
        what: EventDetails,
        now: float,
        session: str | None = None,
        rows: int | None = None,
    ) -> None:
        totals = self._agents.setdefault(who, {})
        is_fresh = all(now - each.last > EPISODE_SECONDS for each in totals.values())
        total = totals.get((what.type, what.name))
        if total is None:
            total = totals[what.type, what.name] = EventTotal(who, what, now)
            self._by_user[who.user] += 1
        total.add(now)
        example = total.example(what, now)
        example.add(now)
        example.session, example.rows = session, rows
        if is_fresh:
            for each in totals.values():
                for other in each.examples.values():
                    other.is_first_cause = other is example
        if total.count == 1 and self._by_user.total() > MAX_TOTALS:
            self._make_room(total)

    def largest_first(self) -> list[EventTotal]:
        """Recoveries come last, since most only echo a refusal or an error."""
        totals = [total for totals in self._agents.values() for total in totals.values()]
        return sorted(totals, key=lambda each: (each.type == "recovery", -each.count, -each.last))

    def _make_room(self, newest: EventTotal) -> None:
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
) -> tuple[EventDetails, int | None]:
    """A COMMIT says nothing by itself, so the writes come with it. Also gives the rows changed."""
    writes: tuple[str, ...] = ()
    if statement is None or statement.kind in _ABOUT_THE_WORK:
        texts = dict.fromkeys(write.statement.redacted for write in attempt.writes)
        writes = tuple(texts)[:MAX_WRITES_SHOWN]
    failed = [name for name, passed in (attempt.checks or {}).items() if not passed]
    sql = None if statement is None else statement.redacted
    rows = attempt.rows_changed() if writes or rule is Rule.TOO_MANY_ROWS else None
    return EventDetails(kind, rule.value, sql, writes, failed[0] if failed else None), rows
