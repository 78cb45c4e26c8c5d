"""The shapes of the probes' answers."""

from typing import TypeVar

import msgspec

from pgguard.sql.facts import Name
from pgguard.wire.frames import ProtocolError

Answer = TypeVar("Answer")


def read(text: str, shape: type[Answer]) -> Answer:
    try:
        return msgspec.json.decode(text, type=shape)
    except msgspec.DecodeError as error:
        raise ProtocolError(f"a statement of pgguard's own got a faulty answer ({error})") from None


class Column(msgspec.Struct, array_like=True, frozen=True):
    relation: int
    number: int
    bare_name: str
    name: str  # quoted where SQL needs it
    is_dropped: bool
    type: int
    modifier: int
    version: str
    traits: str  # what else gives its row a new version


class Relation(msgspec.Struct):
    oid: int
    schema: str
    bare_name: str
    name: str  # qualified, and quoted where SQL needs it
    kind: str
    is_temporary: bool
    version: str
    creator: str
    file: int
    tablespace: int
    last_column: int
    had_rows: bool  # by the statistics
    rows: int  # likewise, or -1
    protections: list[str]  # each as the words for taking it away
    family: list[tuple[str, str] | None]
    columns: dict[int, Column] = {}

    def names(self) -> frozenset[Name]:
        return frozenset([Name(*each) for each in self.family if each])


class Lock(msgspec.Struct, array_like=True):
    oid: int
    is_strong: bool  # enough to keep writers out
    is_exclusive: bool
    is_gone: bool


class Schema(msgspec.Struct, array_like=True):
    oid: int
    bare_name: str
    name: str
    now: str | None  # None once it is dropped
    version: str


class Picture(msgspec.Struct):
    """From catalog.sql."""

    created: int
    last_schema: int
    locked: list[Lock]
    relations: list[Relation]
    columns: list[Column]
    schemas: list[Schema]
    own: set[str]

    def by_oid(self) -> dict[int, Relation]:
        """Above READ COMMITTED, a row can show in two versions. The transaction's own is later."""
        relations = {r.oid: r for r in sorted(self.relations, key=lambda r: r.version in self.own)}
        for column in sorted(self.columns, key=lambda each: each.version in self.own):
            relations[column.relation].columns[column.number] = column
        return relations


class Reached(msgspec.Struct, array_like=True):
    oid: int
    name: str
    kind: str
    is_lockable: bool  # by its own name, and by this role


class Target(msgspec.Struct):
    """From target.sql."""

    oid: int
    name: str
    is_table: bool
    is_temporary: bool
    is_locked: bool  # exclusively, as all is that the transaction has created or altered
    first_column: int | None
    reached: list[Reached]


class Contents(msgspec.Struct, array_like=True):
    """From contents.sql."""

    oid: int
    has_more: bool
    is_empty: bool


# From families.sql: a table, and each member of its family with the parts of its name.
Families = list[tuple[int, list[tuple[int, tuple[str, str] | None]]]]
