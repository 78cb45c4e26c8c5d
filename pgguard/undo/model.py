"""What an undo is given, and what it answers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Any

import psycopg

Connection = psycopg.Connection[Any]


class UndoError(Exception):
    """It cannot be done. The message is for the user.

    `kind` is unknown, ambiguous, not_undoable, too_much, bad_keep, privilege, busy or failed, and
    nothing has changed; or it is outcome_unknown.
    """

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


@dataclass(frozen=True)
class Counts:
    table: str
    inserted: int
    updated: int
    deleted: int


@dataclass(frozen=True)
class Work:
    """A transaction in the journal."""

    id: str  # unique, which a receipt's id is only if no agent meddles
    receipt_id: str
    role: str
    at: datetime
    xid: str
    tables: list[Counts]
    why_not: str | None  # why it cannot be undone
    receipt: Any  # JSON that the role can have written itself
    undoes: list[str] | None  # receipt ids, if it is an undo
    undone_by: str | None  # a receipt id


@dataclass(frozen=True)
class Conflict:
    """`kind`: changed, gone, key_taken, dependants, constraint, schema, sequence or side_effect."""

    kind: str
    table: str | None
    problem: str
    key: dict[str, str | None] | None = None
    columns: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        key = ", ".join(f"{name} = {value}" for name, value in (self.key or {}).items())
        subject = f"{self.table} ({key})" if key else self.table
        return f"{subject}: {self.problem}" if subject else self.problem


class Conflicts(Exception):
    def __init__(self, conflicts: list[Conflict]) -> None:
        self.conflicts = conflicts


@dataclass(frozen=True)
class TablePlan:
    """What the undo does to one table, for one piece of work."""

    table: str
    restore: int  # rows that the work deleted
    revert: int  # that it updated
    remove: int  # that it inserted
    columns: list[str]  # that are reverted


@dataclass(frozen=True)
class Step:
    work: Work
    tables: list[TablePlan]


class State(StrEnum):
    READY = "ready"
    UNDONE = "undone"
    NOTHING_TO_UNDO = "nothing_to_undo"
    CONFLICT = "conflict"


@dataclass
class Result:
    state: State = State.NOTHING_TO_UNDO
    steps: list[Step] = field(default_factory=list)  # newest first; a conflict is in the last
    already_undone: list[Work] = field(default_factory=list)
    triggers: list[str] = field(default_factory=list)  # that are off while it runs
    conflicts: list[Conflict] = field(default_factory=list)  # the first hundred
    conflict_count: int = 0
    receipt: dict[str, Any] | None = None  # the undo's own


@dataclass(frozen=True)
class Progress:
    stage: str  # reading, checking or writing
    step: int  # from 1
    steps: int
    done: int  # rows, in this stage of this step
    total: int


Report = Callable[[Progress], None]
