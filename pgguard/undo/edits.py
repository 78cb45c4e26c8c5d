"""Locks the rows that an undo concerns, holds them against the journal, and says what to write."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Final

from pgguard.undo.images import Values, parse
from pgguard.undo.model import Conflict, Connection
from pgguard.undo.recorded import Recorded
from pgguard.undo.tables import Row, mask, query, record

BATCH: Final = 5_000
MAX_KEY_SHOWN: Final = 80


@dataclass
class Found:
    tid: str
    row: Row


@dataclass
class Revert(Found):
    """Both rows have the same columns: at least the key, and those to revert."""

    target: Row


class Edits:
    """For one table. `advance` is told of each batch of rows that has been looked up."""

    def __init__(
        self, connection: Connection, recorded: Recorded, advance: Callable[[int], None]
    ) -> None:
        self.recorded = recorded
        self.table = recorded.table
        self.conflicts: list[Conflict] = []
        self.deletes: dict[str, Row] = {}  # by tid
        self.updates: list[Revert] = []
        self.inserts: list[Row] = []
        self._connection = connection
        self._advance = advance
        self._names = list(self.table.columns)
        writable = [name for name, column in self.table.columns.items() if not column.generated]
        self._added_columns = [name for name in writable if name not in recorded.columns]
        self._identities = [name for name in writable if self.table.columns[name].always_identity]
        self.writable = writable
        if recorded.key:
            self._check_updated()
            self._check_inserted(self._by_key(recorded.inserted))
            self._check_deleted()
        else:
            self._check_inserted(self._by_value(recorded.inserted))
            self.inserts = list(recorded.deleted)
            advance(len(self.inserts))
        for key in self.table.referenced:
            self._pair_by(key)

    def widen(self, updates: list[Revert]) -> None:
        """Read the columns that these updates leave alone."""
        table = self.table
        statement = (
            f"SELECT t.ctid::text, {table.image(self._names)} FROM ONLY {table.name} AS t"
            " WHERE t.ctid = ANY ($1::tid[])"
        )
        by_tid = {update.tid: update for update in updates}
        for tid, image in query(self._connection, statement, list(by_tid)) if updates else ():
            update = by_tid[tid]
            update.row = self._found(tid, image).row
            update.target = update.row | update.target

    def replace(self, updates: list[Revert]) -> None:
        """Revert rows by deleting them and inserting them again."""
        self.widen(updates)
        for update in updates:
            self.deletes[update.tid] = update.row
            self.inserts.append(update.target)

    def changes(self, update: Revert) -> Row:
        """The values to assign."""
        names = [name for name in self.writable if update.row.get(name) != update.target.get(name)]
        return {name: update.target[name] for name in names}

    def _check_updated(self) -> None:
        updates, key = self.recorded.updated, self.recorded.key
        wanted = [{name: u.after[name] for name in (*key, *u.columns)} for u in updates]
        replaced: list[Revert] = []
        for update, found in zip(updates, self._by_key(wanted, whole=False), strict=True):
            if found is None:
                self._conflict("gone", update.after, "the updated row has been deleted since")
            elif again := [n for n in update.columns if found.row[n] != update.after[n]]:
                problem = f"{', '.join(again)} changed again since"
                self._conflict("changed", update.after, problem, again)
            else:
                target = found.row | {name: update.before[name] for name in update.columns}
                way = self.updates if self._can_update(found.row, target) else replaced
                way.append(Revert(found.tid, found.row, target))
        self.replace(replaced)

    def _check_inserted(self, matches: list[Found | None]) -> None:
        fillers = {name: self.table.columns[name].filler for name in self._added_columns}
        compared = [name for name in self.writable if name not in self.recorded.keep]
        fate = "deleted" if self.recorded.key else "changed or deleted"
        for row, found in zip(self.recorded.inserted, matches, strict=True):
            expected = fillers | row
            if found is None:
                self._conflict("gone", row, f"the inserted row has been {fate} since")
            elif changed := [name for name in compared if found.row[name] != expected[name]]:
                problem = f"{', '.join(changed)} of the inserted row changed since"
                self._conflict("changed", row, problem, changed)
            else:
                self.deletes[found.tid] = found.row

    def _check_deleted(self) -> None:
        rows = self.recorded.deleted
        for row, found in zip(rows, self._by_key(rows), strict=True):
            if found is None:
                self.inserts.append(row)
            elif found.tid not in self.deletes:
                self._conflict("key_taken", row, "the deleted row's key has been taken since")
            elif not self._merge(found.tid, row):  # equal keys can print unalike, as 1.0 and 1.00
                self.inserts.append(row)

    def _pair_by(self, key: list[str]) -> None:
        """Where a row gives way to one with the same referenced key, a delete would cascade."""
        leaving = {tuple([row[name] for name in key]): tid for tid, row in self.deletes.items()}
        unpaired = []
        for row in self.inserts:
            values = tuple([row.get(name) for name in key])
            tid = None if None in values else leaving.pop(values, None)
            if tid is None or not self._merge(tid, row):
                unpaired.append(row)
        self.inserts = unpaired

    def _merge(self, tid: str, restored: Row) -> bool:
        """Turn a delete and an insert into one update, if that is possible."""
        row = self.deletes[tid]
        target = row | {name: v for name, v in restored.items() if name not in self.recorded.keep}
        if not self._can_update(row, target):
            return False
        self.updates.append(Revert(tid, self.deletes.pop(tid), target))
        return True

    def _can_update(self, row: Row, target: Row) -> bool:
        return all(row.get(name) == target.get(name) for name in self._identities)

    def _by_key(self, rows: list[Row], whole: bool = True) -> list[Found | None]:
        """Each row as it is now: `whole`, or else only the columns that it has in `rows`."""
        table, key = self.table, self.recorded.key
        names = [name for name in self._names if whole or any(name in row for row in rows)]
        matches = [
            f"t.{column.quoted}::{column.base_type} {column.equals} x.c{place}::{column.base_type}"
            for place, column in enumerate(table.columns[name] for name in key)
        ]
        statement = (
            f"SELECT x.tid::int, t.ctid::text, {table.image(names, masked=not whole)}"
            f" FROM {table.input(1, key)} JOIN ONLY {table.name} AS t ON {' AND '.join(matches)}"
            " FOR UPDATE OF t"
        )
        found: list[Found | None] = [None] * len(rows)
        for start in range(0, len(rows), BATCH):
            batch = rows[start : start + BATCH]
            keys = [
                record(str(place), row, key) | {"mask": mask(row, names)}
                for place, row in enumerate(batch, start)
            ]
            for place, tid, image in query(self._connection, statement, json.dumps(keys)):
                values = zip(names, parse(image), strict=False)
                found[place] = Found(tid, {n: v for n, v in values if whole or n in rows[place]})
            self._advance(len(batch))
        return found

    def _by_value(self, rows: list[Row]) -> list[Found | None]:
        """With no key, the table is read once. Of equal rows, any will do."""
        if not rows:
            return []
        table, names = self.table, self.recorded.columns
        fields = ", ".join([f"x.c{place}" for place in range(len(names))])
        statement = (
            f"SELECT t.ctid::text, {table.image(self._names)} FROM ONLY {table.name} AS t"
            f' WHERE {table.image(names)} COLLATE "C"'
            f" IN (SELECT concat(ROW({fields})) FROM {table.input(1, names)}) FOR UPDATE OF t"
        )
        wanted = json.dumps([record(None, row, names) for row in rows])
        candidates: dict[Values, list[Found]] = defaultdict(list)
        for tid, image in query(self._connection, statement, wanted):
            found = self._found(tid, image)
            candidates[tuple([found.row[name] for name in names])].append(found)
        self._advance(len(rows))
        equals = [candidates[tuple([row[name] for name in names])] for row in rows]
        return [each.pop() if each else None for each in equals]

    def _found(self, tid: str, image: str) -> Found:
        return Found(tid, dict(zip(self._names, parse(image), strict=False)))

    def _conflict(self, kind: str, row: Row, problem: str, columns: Iterable[str] = ()) -> None:
        shown = {name: row[name] for name in self.recorded.key or self.recorded.columns[:3]}
        key = {name: value and value[:MAX_KEY_SHOWN] for name, value in shown.items()}
        self.conflicts.append(Conflict(kind, self.table.name, problem, key, list(columns)))
