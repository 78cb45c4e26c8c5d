"""What an undo is given, and what it answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Any

import psycopg

Connection = psycopg.Connection[Any]


class UndoError(Exception):
    """It cannot be done. The message is for the user.

    `kind` is unknown, ambiguous, not_undoable, too_much, bad_keep, bad_table, bad_trigger,
    privilege, busy or failed, and nothing has changed; or it is outcome_unknown.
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
    partly_undone_by: list[str] = field(default_factory=list)  # receipt ids, until all is undone


@dataclass(frozen=True)
class LaterWork:
    """The newest journaled transaction that has changed a row since."""

    id: str
    receipt_id: str
    role: str
    at: datetime


@dataclass(frozen=True)
class Conflict:
    """Why a row, or with no `key` a whole table, cannot be undone.

    `kind` is changed, gone, key_taken, dependants, constraint, trigger, schema, sequence or
    side_effect. `key` and `now` hold only what the person who undoes may read.
    """

    kind: str
    table: str | None
    problem: str
    key: dict[str, str | None] | None = None
    columns: list[str] = field(default_factory=list)
    now: dict[str, str | None] | None = None  # the row's values today, in `columns` if it has any
    later: LaterWork | None = None
    trigger: str | None = None  # the name to give as `despite`, if that would help
    keep: list[str] = field(default_factory=list)  # the patterns to give, if that would help
    step: str = ""  # what to do about it, in the command line's words
    receipt_id: str | None = None  # of the work that it holds up

    def __str__(self) -> str:
        key = ", ".join(f"{name} = {value}" for name, value in (self.key or {}).items())
        subject = f"{self.table} ({key})" if key else self.table
        return f"{subject}: {self.problem}" if subject else self.problem


@dataclass(frozen=True)
class TablePlan:
    """What the undo does to one table, for one piece of work."""

    table: str
    restore: int  # rows that the work deleted
    revert: int  # that it updated
    remove: int  # that it inserted
    columns: list[str]  # that are reverted


@dataclass(frozen=True)
class Left:
    """Rows of one table and one piece of work that stay as they are, for a later undo.

    `reason` is conflict, linked (they go with rows that are left), keep, table or until.
    """

    receipt_id: str
    table: str
    reason: str
    rows: int
    columns: list[str]  # under keep, the only ones that are left


@dataclass(frozen=True)
class Step:
    work: Work
    tables: list[TablePlan]


class State(StrEnum):
    READY = "ready"
    UNDONE = "undone"
    PARTLY_UNDONE = "partly_undone"  # see `left`
    NOTHING_TO_UNDO = "nothing_to_undo"  # no row would change, so nothing is marked
    CONFLICT = "conflict"


@dataclass
class Result:
    state: State = State.NOTHING_TO_UNDO
    steps: list[Step] = field(default_factory=list)  # newest first; a conflict is in the last
    already_undone: list[Work] = field(default_factory=list)
    triggers: list[str] = field(default_factory=list)  # that are off while it runs
    # The first hundred. In any state but CONFLICT, they were skipped.
    conflicts: list[Conflict] = field(default_factory=list)
    conflict_count: int = 0
    left: list[Left] = field(default_factory=list)
    receipt: dict[str, Any] | None = None  # the undo's own


@dataclass(frozen=True)
class Options:
    """Which part of the work to undo. `runner.plan` and `runner.apply` take these as keywords."""

    # Columns to leave as they are: column, table.column or schema.table.column, with * and ?.
    keep: Sequence[str] = ()
    tables: Sequence[str] = ()  # only these: table or schema.table, with their partitions
    until: datetime | None = None  # only work up to this time
    skip_conflicts: bool = False
    despite: Sequence[str] = ()  # triggers and rules that a person has judged to be no bar


@dataclass(frozen=True)
class Progress:
    stage: str  # that begins: reading, checking or writing
    step: int  # from 1
    steps: int
    rows: int  # of this step


Report = Callable[[Progress], None]
