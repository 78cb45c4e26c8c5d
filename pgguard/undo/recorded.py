"""One transaction's net changes to one table, in the terms of today's columns."""

from dataclasses import dataclass
from typing import Any

from pgguard.undo import images
from pgguard.undo.model import Conflict, Conflicts, TablePlan
from pgguard.undo.tables import Row, Table


@dataclass(frozen=True)
class Update:
    """Only the key and the changed columns are sure to hold the row's values."""

    before: Row
    after: Row
    columns: list[str]  # to revert


class Recorded:
    """`layout` is a table's entry in the answer of pgguard.journal_hold()."""

    def __init__(
        self, table: Table, layout: dict[str, Any], changes: list[images.Change], keep: set[str]
    ) -> None:
        self.table = table
        self.keep = keep
        self._changes = changes
        key = [place - 1 for place in layout["key"]]
        net = images.net(changes, key)
        lost = _lost_columns(table, layout)
        self._names = [
            (place, name) for place, name in enumerate(layout["now"]) if place not in lost
        ]
        self.key: list[str] = [layout["now"][place] for place in key]
        # Postgres computes the generated ones again.
        self.columns = [name for _, name in self._names if not table.columns[name].generated]
        self.deleted = [self._row(values) for values in net.deleted]
        self.inserted = [self._row(values) for values in net.inserted]
        revertible = [name for name in self.columns if name not in keep]
        self.updated: list[Update] = []
        for before, after in [(self._row(old), self._row(new)) for old, new in net.updated]:
            if changed := [name for name in revertible if before[name] != after[name]]:
                self.updated.append(Update(before, after, changed))

        conflicts = [
            Conflict("schema", table.name, f"the column {name} has been {fate}", columns=[name])
            for place, fate in lost.items()
            for name in [layout["columns"][place]]
            if place in key or (name not in keep and _needs(net, place))
        ]
        if key and not conflicts and set(self.key) != set(table.key):
            conflicts = [Conflict("schema", table.name, "its primary key has been changed")]
        if conflicts:
            raise Conflicts(conflicts)

    def __len__(self) -> int:
        return len(self.deleted) + len(self.updated) + len(self.inserted)

    def plan(self) -> TablePlan:
        reverted = {name for update in self.updated for name in update.columns}
        columns = [name for name in self.columns if name in reverted]
        counts = len(self.deleted), len(self.updated), len(self.inserted)
        return TablePlan(self.table.name, *counts, columns)

    def each_update(self) -> list[tuple[Row, Row]]:
        """Every update as it was recorded, not netted, oldest first."""
        return [
            (self._row(images.parse(before)), self._row(images.parse(after)))
            for before, after in self._changes
            if before and after
        ]

    def _row(self, values: images.Values) -> Row:
        return {name: values[place] for place, name in self._names}


def _lost_columns(table: Table, layout: dict[str, Any]) -> dict[int, str]:
    lost = {}
    for place, (name, declared) in enumerate(zip(layout["now"], layout["types"], strict=True)):
        if name not in table.columns:
            lost[place] = "dropped"
        elif table.columns[name].declared_type != declared:
            lost[place] = f"retyped from {declared} to {table.columns[name].declared_type}"
    return lost


def _needs(net: images.Net, place: int) -> bool:
    whole_rows = bool(net.deleted or net.inserted)
    return whole_rows or any(before[place] != after[place] for before, after in net.updated)
