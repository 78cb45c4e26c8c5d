"""Judges a commit against the trial that was approved, from snapshots of the tables alone.

It imports nothing from pgguard. A snapshot maps each table to its rows by key, or by a `tag`
that no work changes, so that a row can be followed through a change of its key.
"""

from collections import Counter
from datetime import UTC, datetime, timedelta

TABLES = ("stock", "orders", "lines")
GENERATED_KEYS = ("orders", "lines")
SLACK = timedelta(minutes=1)


def snapshot(connection):
    def rows(table):
        cursor = connection.execute(f"TABLE public.{table}")
        names = [column.name for column in cursor.description]
        found = [dict(zip(names, row, strict=True)) for row in cursor]
        return {row.get("tag") or row["id"]: row for row in found}

    return {table: rows(table) for table in TABLES}


class Effect:
    def __init__(self, before, after):
        self.at = datetime.now()
        self.deleted, self.updated, self.inserted = {}, {}, Counter()
        for table in TABLES:
            old, new = before[table], after[table]
            for key, row in old.items():
                if key not in new:
                    self.deleted[table, key] = row
                    continue
                for name, value in row.items():
                    if new[key][name] != value:
                        self.updated[table, key, name] = (value, new[key][name])
            for key in new.keys() - old.keys():
                self.inserted[table, _content(table, new[key], before, after)] += 1

    def __bool__(self):
        return bool(self.deleted or self.updated or self.inserted)

    def beyond(self, shown):
        """Each change that the trial's effect does not cover."""
        found = [key for key, row in self.deleted.items() if shown.deleted.get(key) != row]
        found += self.inserted - shown.inserted
        for cell, change in self.updated.items():
            if cell not in shown.updated or not _is_like(
                change, shown.updated[cell], self.at - shown.at
            ):
                found.append(cell)
        return found


def _content(table, row, before, after):
    """A new row without its generated values, and with a new parent in place of its key."""
    row = {name: "now" if _is_now(value) else value for name, value in row.items()}
    if table in GENERATED_KEYS:
        del row["id"]
    parent = row.get("order_id")
    if parent in after["orders"] and parent not in before["orders"]:
        row["order_id"] = _content("orders", after["orders"][parent], before, after)
    return tuple(row.items())


def _is_now(value):
    return isinstance(value, datetime) and abs(value - datetime.now(UTC)) <= SLACK


def _is_like(change, shown, elapsed):
    if change[1] == shown[1]:
        return True
    if isinstance(change[1], datetime) and isinstance(shown[1], datetime):
        return abs(change[1] - shown[1] - elapsed) <= SLACK
    if all(isinstance(value, int) for value in (*change, *shown)):
        return change[1] - change[0] == shown[1] - shown[0]
    return False
