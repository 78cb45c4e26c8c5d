"""What a step looks at, and what it can add to the plan."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

from psycopg import Connection, sql

from pgguard.policy.file.model import Profile

MAX_NAMED: Final = 5


@dataclass(frozen=True)
class Site:
    """Its connection is the admin's, in autocommit."""

    connection: Connection[Any]
    agent: str
    approver: str
    profile: Profile  # that the agent will have
    policy_file: Path
    policy_addition: str  # what the file lacks for that

    def column(self, query: str) -> list[Any]:
        """The query may use %(agent)s and %(approver)s, the roles' names."""
        return [row[0] for row in self.rows(query)]

    def rows(self, query: str) -> list[Any]:
        roles = {"agent": self.agent, "approver": self.approver}
        return self.connection.execute(query, roles).fetchall()

    def holds(self, condition: str) -> bool:
        return bool(self.column(f"SELECT {condition}")[0])

    @property
    def admin(self) -> str:
        return str(self.column("SELECT current_user")[0])


@dataclass(frozen=True)
class Obstacle:
    """Stops everything before anything is changed. It says what to grant or correct."""

    text: str


@dataclass(frozen=True)
class Caveat:
    """Something that init will not or cannot arrange."""

    text: str


@dataclass(frozen=True)
class Change:
    summary: str
    make: Callable[[], Iterable[Caveat | Obstacle]]  # an Obstacle is a part that was left undone
    # For --print. It runs in a transaction that is rolled back, after those of earlier changes.
    script: Callable[[], Iterable[str]]


Item = Obstacle | Caveat | Change
Step = Callable[[Site], Iterator[Item]]


def by_sql(site: Site, summary: str, statements: Sequence[str]) -> Change:
    """Each commits alone, so that thousands of tables need no more locks than a few."""

    def make() -> list[Caveat]:
        for statement in statements:
            site.connection.execute(statement)
        return []

    return Change(summary, make, lambda: statements)


def quoted(name: str) -> str:
    return sql.Identifier(name).as_string()


def some(names: Sequence[str]) -> str:
    more = f" and {len(names) - MAX_NAMED:,} more" if len(names) > MAX_NAMED else ""
    return ", ".join(names[:MAX_NAMED]) + more


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
