"""Guesses who blocks whom, from the tables that sessions have named.

pgguard has no login of its own with which to ask Postgres. It sees no row, no trigger and no client
that goes round it, so what it finds is only likely.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Final

from pgguard.session.record.events import Activity, Glimpse
from pgguard.sql.facts import Kind, Statement

PATIENCE_SECONDS: Final = 1.0  # a shorter wait or rest is ordinary

# How strongly a statement locks a table. Two conflict when they add up to _CONFLICT.
_READ: Final = 1
_ROWS: Final = 2
_TABLE: Final = 3
_CONFLICT: Final = 4

Locks = dict[str, int]


class Suspect:
    """What one session holds and waits for."""

    def __init__(
        self, session: str, place: object, state: Activity, glimpse: Glimpse, now: float
    ) -> None:
        attempt = glimpse.attempt
        self.session = session
        self.place = place  # its server and database
        self.glimpse = glimpse
        self.started = attempt.started
        self.since = glimpse.since
        self.running = glimpse.running
        self.is_lingering = now - glimpse.since >= PATIENCE_SECONDS
        self.blocker: Suspect | None = None
        self.victims = 0
        written = [write.statement for write in attempt.writes]
        # Postgres may hold back a script's replies, so any statement of it may be the one to wait.
        due = [each for each in glimpse.due if each.kind is not Kind.TRANSACTION]
        self.statement = min(due, key=lambda each: not each.targets, default=glimpse.statement)
        latest = [self.statement] if self.statement and attempt.statement_count else []
        self.wanted: Locks = _locks(due or latest) if glimpse.running else {}
        self.held: Locks = {}
        self.holds: str | None = None
        self.last_write: Statement | None = None
        if state is not Activity.FENCED:
            self.last_write = written[-1] if written else None
            self.held = _locks([*attempt.statements, *written, *due, *latest])
            finished = attempt.statements[: max(attempt.statement_count - glimpse.running, 0)]
            if any(each.kind is not Kind.READ for each in written):
                self.holds = "writes"
            elif locking := [each for each in finished if each.locks_rows or _takes_table(each)]:
                self.holds, self.last_write = "locks", locking[-1]
            elif written:
                self.holds = "possible_writes"

    @property
    def concern(self) -> str | None:
        if self.blocker is not None:
            return "blocked"
        if self.victims:
            return "blocking"
        if not self.is_lingering:
            return None
        return "waiting" if self.running else "holding" if self.holds else None


def link(suspects: list[Suspect]) -> None:
    """Gives each waiting session its likeliest blocker, and each root its count of victims."""
    # For each table and strength, the two likeliest holders: the first may be the waiter itself.
    holders: defaultdict[tuple[object, str, int], list[Suspect]] = defaultdict(list)
    ordered = sorted((each for each in suspects if each.is_lingering), key=_likelihood)
    for suspect in ordered:
        for table, strength in suspect.held.items():
            likeliest = holders[suspect.place, table, strength]
            if len(likeliest) < 2:
                likeliest.append(suspect)
    # A blocker always comes earlier in this order, so no chain is a circle.
    order = {suspect: index for index, suspect in enumerate(ordered)}
    roots: dict[Suspect, Suspect] = {}
    for waiter in ordered:
        rivals = [
            holder
            for table, wanted in waiter.wanted.items()
            for strength in range(_CONFLICT - wanted, _TABLE + 1)
            for holder in holders.get((waiter.place, table, strength), ())
            if order[holder] < order[waiter] and holder.started <= waiter.since
        ]
        if rivals:
            blocker = waiter.blocker = min(rivals, key=order.__getitem__)
            roots[waiter] = root = roots.get(blocker, blocker)
            root.victims += 1


def _likelihood(suspect: Suspect) -> tuple[bool, float]:
    return suspect.running, suspect.since if suspect.running else suspect.started


def _takes_table(statement: Statement) -> bool:
    is_lock = statement.command.startswith("LOCK")
    return statement.kind is Kind.DDL or statement.truncates or is_lock


def _locks(statements: Iterable[Statement]) -> Locks:
    locks: Locks = {}
    for statement in {id(each): each for each in statements}.values():
        for table, strength in _locks_of(statement):
            locks[table] = max(strength, locks.get(table, 0))
    return locks


def _locks_of(statement: Statement) -> Iterator[tuple[str, int]]:
    """By bare name, since one session may spell out a schema that another leaves to its path."""
    strongest = _TABLE if _takes_table(statement) else _ROWS
    takes_all = statement.locks_rows or (strongest == _TABLE and not statement.targets)
    for table in statement.tables:
        yield table.name, strongest if takes_all else _READ
    for table in statement.targets:
        yield table.name, strongest
