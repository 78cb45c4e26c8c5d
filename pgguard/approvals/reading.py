"""Reads stored work (see work.py) for a person. An agent can store any text, so it trusts none."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec
from psycopg import Connection

from pgguard.approvals.binary import Types
from pgguard.approvals.parameters import column_names


@dataclass(frozen=True)
class Piece:
    """A stretch of SQL, or a parameter. `ignored` names the column if it may differ on resend."""

    text: str | None
    type: str | None = None
    ignored: str | None = None


@dataclass(frozen=True)
class CopyData:
    text: str  # its start, if `bytes` is over work.COPY_BYTES_SHOWN
    bytes: int
    sha256: str


@dataclass
class Run:
    parameters: list[Piece]
    copy: CopyData | None = None


@dataclass
class Write:
    """One statement, and each time in a row that it ran."""

    sql: list[Piece]
    scope: dict[str, str]
    runs: list[Run] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(piece.text or "" for piece in self.sql)

    def labels(self) -> dict[int, str]:
        """The column that each parameter is for, where the statement tells."""
        return column_names(self.text)


class _Mark(msgspec.Struct, forbid_unknown_fields=True):
    ignored: str


class _Value(msgspec.Struct, forbid_unknown_fields=True):
    type: int = 0
    text: str | None = None
    hex: str | None = None
    ignored: str | None = None


class _Item(msgspec.Struct, forbid_unknown_fields=True):
    sql: list[str | _Mark] | None = None
    scope: dict[str, str] | None = None
    parameters: list[_Value | None] = []
    copy: str | None = None
    bytes: int = 0
    sha256: str = ""


def read_work(connection: Connection[Any], work: str, ignored: str) -> list[Write] | None:
    try:
        items = msgspec.convert(json.loads(work), list[_Item])
        values = msgspec.convert(json.loads(ignored), list[str | _Value | None])
        return _writes(items, iter(values), Types(connection))
    except (ValueError, msgspec.ValidationError, RecursionError, StopIteration, IndexError):
        return None


def _writes(items: list[_Item], values: Iterator[str | _Value | None], types: Types) -> list[Write]:
    def piece(value: str | _Value | _Mark | None) -> Piece:
        column = None
        if isinstance(value, _Mark | _Value) and value.ignored is not None:
            column, value = value.ignored, next(values)
        if not isinstance(value, _Value):
            return Piece(value if isinstance(value, str) else None, None, column)
        text = value.text if value.hex is None else types.text(value.type, bytes.fromhex(value.hex))
        return Piece(text, types.name(value.type), column)

    writes: list[Write] = []
    stored: list[str | _Mark] = []
    sql: list[Piece] = []
    marked = False  # so each repeat of the statement has values of its own
    for item in items:
        if item.copy is not None:
            writes[-1].runs[-1].copy = CopyData(item.copy, item.bytes, item.sha256)
            continue
        if item.sql is not None or marked:
            stored = stored if item.sql is None else item.sql
            sql = [piece(each) for each in stored]
            marked = any(each.ignored is not None for each in sql)
        scope = writes[-1].scope if item.scope is None else item.scope
        if not writes or (writes[-1].sql, writes[-1].scope) != (sql, scope):
            writes.append(Write(sql, scope))
        writes[-1].runs.append(Run([piece(each) for each in item.parameters]))
    return writes
