"""What the journal holds of a transaction, as far as the reader may see it."""

import re
from collections.abc import Collection, Generator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Final, NamedTuple

from pgguard.undo import history
from pgguard.undo.model import Connection, Work

# Netting reads and sorts all of a transaction's rows, for each page.
MAX_NETTED_ROWS: Final = 20_000
SHORT_VALUES: Final = 200
WHOLE_VALUES: Final = 2**31 - 1
_FIELD: Final = re.compile(r'(?:"((?:[^"]++|"")*+)"|([^,]*+)),')

Image = dict[str, str | None]


class Change(NamedTuple):
    """An update's images hold its key and the columns that changed."""

    table: str
    key: Image  # empty if the table has none, or that is hidden
    before: Image | None
    after: Image | None
    changed: list[str]  # by an update
    hidden: list[str]

    @property
    def action(self) -> str:
        return "insert" if self.before is None else "delete" if self.after is None else "update"


@dataclass(frozen=True)
class Table:
    oid: int
    name: str
    columns: list[str]
    key: list[str]
    hidden: list[str]
    rows: int  # net, where the journal could tell
    is_altered: bool

    @classmethod
    def of(cls, oid: str, layout: dict[str, Any]) -> "Table":
        columns = layout["columns"]
        key, hidden = ([columns[at - 1] for at in layout[each]] for each in ("key", "hidden"))
        rows = sum(layout["net"])
        return cls(int(oid), layout["name"], columns, key, hidden, rows, layout["altered"])

    def change(self, before: str | None, after: str | None, places: list[int] | None) -> Change:
        old, new = self._image(before), self._image(after)
        key = {name: value for name, value in (old or new or {}).items() if name in self.key}
        if len(key) < len(self.key):
            key = {}
        if old is None or new is None:
            return Change(self.name, key, old, new, [], self.hidden)
        changed = [name for name in old if old[name] != new.get(name)]
        if places is not None:  # values were cut, and may differ further on
            changed = [self.columns[place - 1] for place in places]
        if self.key:
            kept = [name for name in old if name in changed or name in self.key]
            old, new = {name: old[name] for name in kept}, {name: new.get(name) for name in kept}
        return Change(self.name, key, old, new, changed, self.hidden)

    def _image(self, image: str | None) -> Image | None:
        if image is None:
            return None
        values = [
            (bare or None) if quoted is None else quoted.replace('""', '"').replace("\\\\", "\\")
            for quoted, bare in (each.groups() for each in _FIELD.finditer(image[1:-1] + ","))
        ]
        pairs = zip(self.columns, values, strict=False)  # it may be from before a column was added
        return {name: value for name, value in pairs if name not in self.hidden}


class Approval(NamedTuple):
    request: str
    by: str
    at: datetime


class Undo(NamedTuple):
    receipt_id: str
    by: str
    at: datetime
    is_partial: bool


@dataclass(frozen=True)
class Record:
    work: Work
    tables: dict[int, Table]
    row_count: int  # as recorded
    is_pruned: bool
    statements: list[tuple[str, int]]  # its writes without their values, and how often each ran
    subject: str | None
    settings: dict[str, str]
    approval: Approval | None
    undos: list[Undo] = field(default_factory=list)  # that are in force

    def for_whom(self) -> str:
        settings = [f"{name} = {value}" for name, value in self.settings.items()]
        return ", ".join(filter(None, [self.subject, *settings]))

    def is_netted(self, table: Table) -> bool:
        return self.row_count <= MAX_NETTED_ROWS and not table.hidden and not table.is_altered


def of(connection: Connection, works: Collection[Work]) -> list[Record]:
    with history.transaction(connection):
        return list(described(connection, works).values())


def described(connection: Connection, works: Collection[Work]) -> dict[str, Record]:
    """By `id`, inside a transaction."""
    query = "SELECT * FROM pgguard.journal_details(%s)"
    details = {row[0]: row[1:] for row in connection.execute(query, [[w.id for w in works]])}
    undos = {name for work in works for name in (work.undone_by, *work.partly_undone_by) if name}
    undoers = {
        each.receipt_id: each
        for name in undos
        for each in history.search(connection, name=name, most=10)
        if each.undoes is not None
    }
    records = {}
    for work in works:
        if work.id not in details:  # it has just been pruned
            continue
        layouts, row_count, is_pruned, statements, principal, *approval = details[work.id]
        tables = sorted(map(Table.of, layouts, layouts.values()), key=lambda table: table.name)
        records[work.id] = Record(
            work,
            {table.oid: table for table in tables},
            row_count,
            is_pruned,
            _statements(statements),
            (principal or {}).get("subject"),
            (principal or {}).get("settings") or {},
            Approval(*approval) if approval[0] else None,
            [
                Undo(name, _author(undoers[name]), undoers[name].at, name != work.undone_by)
                for name in (*work.partly_undone_by, work.undone_by)
                if name in undoers
            ],
        )
    return records


def _author(undo: Work) -> str:
    return str(undo.receipt.get("by") or undo.role)


def _statements(stored: object) -> list[tuple[str, int]]:
    """The role can have written them itself."""
    entries = stored if isinstance(stored, list) else []
    pairs = [each for each in entries if isinstance(each, list) and len(each) == 2]
    return [(sql, times) for sql, times in pairs if isinstance(sql, str) and isinstance(times, int)]


def changes(
    connection: Connection,
    record: Record,
    table: Table,
    *,
    skip: int = 0,
    most: int | None = None,
    longest: int = WHOLE_VALUES,
) -> Generator[Change, None, None]:
    """One table's rows, streamed. The connection is busy until they have all been read."""
    with history.transaction(connection), connection.cursor("changes") as cursor:
        cursor.itersize = 1000
        cursor.execute(
            "SELECT * FROM pgguard.journal_page(%s, %s::oid, %s, %s, %s, %s)",
            [record.work.id, table.oid, record.is_netted(table), skip, most, longest],
        )
        for images in cursor:
            yield table.change(*images)


def glimpses(connection: Connection, records: list[Record], most: int) -> dict[str, list[Change]]:
    """By `id`, the first rows that each recorded."""
    found: dict[str, list[Change]] = {record.work.id: [] for record in records}
    tables = {record.work.id: record.tables for record in records}
    with history.transaction(connection):
        for holder, oid, *images in connection.execute(
            "SELECT * FROM pgguard.journal_glimpses(%s, %s, %s)", [list(found), most, SHORT_VALUES]
        ):
            found[holder].append(tables[holder][oid].change(*images))
    return found
