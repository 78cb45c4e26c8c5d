"""What the ledger has kept, and what a restore answers."""

from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum

import msgspec

from pgguard.undo.model import UndoError


class RestoreError(UndoError):
    """It cannot be done, and nothing has changed. The message is for the user.

    Besides those of an undo, `kind` can be not_restorable, pruned, name_taken or conflict.
    """


class State(StrEnum):
    READY = "ready"
    RESTORED = "restored"
    ALREADY_RESTORED = "already_restored"


@dataclass(frozen=True)
class Status:
    has_copies: bool  # it kept some, and they have not been pruned
    restored_by: str | None
    restored_at: datetime | None


@dataclass
class Result:
    """Each list holds phrases for people to read."""

    receipt_id: str
    state: State = State.READY
    data: list[str] = field(default_factory=list)  # such as "table public.old, with 3 rows"
    objects: list[str] = field(default_factory=list)  # the rest that returns, such as indexes
    left_out: list[str] = field(default_factory=list)  # what does not, each with the reason
    restored_by: str | None = None
    restored_at: datetime | None = None


class Column(msgspec.Struct):
    """Names here and below are quoted for SQL, but for those of roles."""

    name: str
    number: int
    type: str
    fate: str | None  # drop, retype or widen
    collation: str | None
    default: str | None  # or a generated column's expression
    generated: str
    is_key: bool
    is_domain: bool
    is_local: bool
    is_inherited: bool
    storage: list[str]

    def declared(self) -> str:
        return f"{self.type} COLLATE {self.collation}" if self.collation else self.type


class Copy(msgspec.Struct):
    """From pgguard.kept_layouts()."""

    relation: int
    name: str
    kind: str
    owner: str
    loses: str  # table, rows or columns
    columns: list[Column]
    read: list[str] | None
    reread: list[str] | None
    was_emptied: bool
    why_lost: str | None
    counts: dict[str, str] | None = None


class Definition(msgspec.Struct):
    """From pgguard.kept_definitions()."""

    address: tuple[int, int, int] | None
    kind: str
    name: str
    owner: str | None
    statements: list[tuple[int, str]]  # each with its phase
    host: str | None = None
    depth: int = 0
    needs: list[tuple[str, str, str]] = []
    is_labelled: bool = False
    removal: str | None = None

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"


class Step(msgspec.Struct):
    """What was kept ahead of one statement."""

    number: int
    has_same_oids: bool
    search_path: list[str]
    copies: list[Copy]
    objects: list[Definition]


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
