"""Writes one transaction's undo, and makes sure that nothing else happened.

It is one statement, since foreign keys are checked at a statement's end. So no order of tables is
needed, which cycles would not have. Unique indexes are checked row by row, so deletes come first,
then updates, then inserts.
"""

import json
from collections import Counter, defaultdict
from contextlib import suppress
from typing import Final

from psycopg import DataError, IntegrityError, errors

from pgguard.undo.edits import Edits
from pgguard.undo.history import message_of
from pgguard.undo.images import Values, parse
from pgguard.undo.model import Conflict, Conflicts, Connection, UndoError
from pgguard.undo.tables import Row, Table, given, query, record

COUNTS: Final = """
    SELECT oid, oid::regclass::text, pg_stat_get_xact_tuples_inserted(oid),
        pg_stat_get_xact_tuples_updated(oid), pg_stat_get_xact_tuples_deleted(oid)
    FROM pg_class WHERE relkind = 'r' AND oid >= 16384 AND relnamespace <> 'pgguard'::regnamespace
"""
WRITE_LOCKED: Final = """
    AND oid = ANY (ARRAY(
        SELECT relation FROM pg_locks WHERE pid = pg_backend_pid() AND mode = 'RowExclusiveLock'
    ))
"""
ACTIONS: Final = ("insert", "update", "delete")


class Counters:
    """The server's counts of changed rows, which also hold failed statements and earlier work."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        if query(connection, "SHOW track_counts").fetchall() != [("on",)]:
            raise UndoError("failed", "an undo needs track_counts = on, to check what it changed")
        self.reset()

    def reset(self) -> None:
        self._counts = {oid: counts for oid, _, *counts in query(self._connection, COUNTS)}

    def expect(self, edits: list[Edits]) -> None:
        planned = {e.table.oid: (len(e.inserts), len(e.updates), len(e.deletes)) for e in edits}
        conflicts = []
        for oid, name, *counts in query(self._connection, COUNTS + WRITE_LOCKED):
            earlier, self._counts[oid] = self._counts.get(oid, [0, 0, 0]), counts
            for action, now, then, plan in zip(
                ACTIONS, counts, earlier, planned.get(oid, (0, 0, 0)), strict=True
            ):
                if (extra := now - then - plan) > 0:
                    rows = "1 dependent row" if extra == 1 else f"{extra:,} dependent rows"
                    problem = f"the undo would also {action} {rows}, through a foreign key"
                    conflicts.append(Conflict("dependants", name, problem))
                elif extra:
                    conflicts.append(Conflict("side_effect", name, f"a row refused its {action}"))
        if conflicts:
            raise Conflicts(conflicts)


def write(connection: Connection, edits: list[Edits], counters: Counters) -> None:
    try:
        try:
            differences = _attempt(connection, edits)
        except (errors.UniqueViolation, errors.ExclusionViolation):
            for each in edits:
                _untangle(connection, each)
            counters.reset()
            differences = _attempt(connection, edits)
    except (IntegrityError, DataError) as error:
        kind = {"23505": "key_taken", "23503": "dependants"}.get(error.sqlstate or "", "constraint")
        if kind == "dependants" and "is not present" in (error.diag.message_detail or ""):
            kind = "gone"
        raise Conflicts([Conflict(kind, None, message_of(error))]) from error
    counters.expect(edits)
    if differences:
        raise Conflicts(differences)


class _Statement:
    def __init__(self) -> None:
        self.parts: list[str] = []
        self.parameters: list[str] = []
        self.expected: list[tuple[Table, Counter[Values]]] = []

    def delete(self, table: Table, tids: list[str]) -> None:
        source = self._source(table, [], [(tid, {}) for tid in tids])
        self.parts.append(
            f"DELETE FROM ONLY {table.name} AS t USING {source} WHERE t.ctid = x.tid::tid"
            " RETURNING '()'"
        )

    def update(self, table: Table, names: list[str], rows: list[tuple[str | None, Row]]) -> None:
        source = self._source(table, names, rows)
        self.parts.append(
            f"UPDATE ONLY {table.name} AS t SET {_assignments(table, names)} FROM {source}"
            f" WHERE t.ctid = x.tid::tid RETURNING {table.image(names, masked=True)}"
        )

    def insert(self, table: Table, names: list[str], rows: list[Row]) -> None:
        source = self._source(table, names, [(None, row) for row in rows])
        columns = ", ".join([table.columns[name].quoted for name in names])
        values = ", ".join([table.value(names, name) for name in names])
        self.parts.append(
            f"INSERT INTO {table.name} AS t {f'({columns})' if names else ''}"
            f" OVERRIDING SYSTEM VALUE SELECT {values} FROM {source} RETURNING {table.image(names)}"
        )

    def _source(self, table: Table, names: list[str], rows: list[tuple[str | None, Row]]) -> str:
        self.parameters.append(json.dumps([record(tid, row, names) for tid, row in rows]))
        values = [tuple([row.get(name) for name in names]) or (None,) for _, row in rows]
        self.expected.append((table, Counter(values)))
        return table.input(len(self.parameters), names)

    def text(self) -> str:
        # Reading each part in turn is what runs them in order.
        parts = ", ".join([f"p{n} (image) AS ({part})" for n, part in enumerate(self.parts)])
        reads = [f"SELECT {n}, image FROM p{n}" for n in range(len(self.parts))]
        return f"WITH {parts} {' UNION ALL '.join(reads)}"


def _assignments(table: Table, names: list[str]) -> str:
    """A column that a row was not given keeps its stored value, which is not even read."""
    return ", ".join(
        f"{quoted} = CASE WHEN {given(place)} THEN {table.value(names, name)} ELSE t.{quoted} END"
        for place, name in enumerate(names)
        for quoted in [table.columns[name].quoted]
    )


def _attempt(connection: Connection, edits: list[Edits]) -> list[Conflict]:
    """Returns the tables in which the rows did not come out as they went in."""
    statement = _Statement()
    for each in edits:
        if each.deletes:
            statement.delete(each.table, list(each.deletes))
    for each in edits:
        each.updates = [update for update in each.updates if each.changes(update)]
        changes: list[tuple[str | None, Row]] = [(u.tid, each.changes(u)) for u in each.updates]
        if names := [name for name in each.writable if any(name in row for _, row in changes)]:
            statement.update(each.table, names, changes)
    for each in edits:
        shapes = defaultdict(list)
        for row in each.inserts:
            shapes[tuple([name for name in each.writable if name in row])].append(row)
        for shape, rows in shapes.items():
            statement.insert(each.table, list(shape), rows)
    if not statement.parts:
        return []

    written: list[Counter[Values]] = [Counter() for _ in statement.parts]
    with connection.transaction():
        # Rows are then fetched by address, in the order given.
        _set_planner(connection, "off")
        for part, image in query(connection, statement.text(), *statement.parameters):
            written[part][parse(image)] += 1
        _set_planner(connection, "on")
    return [
        Conflict("side_effect", table.name, "its rows do not come out as they were recorded")
        for (table, expected), rows in zip(statement.expected, written, strict=True)
        if rows != expected
    ]


def _set_planner(connection: Connection, value: str) -> None:
    methods = ("hashjoin", "mergejoin", "seqscan")
    query(connection, ";".join([f"SET LOCAL enable_{method} = {value}" for method in methods]))


def _untangle(connection: Connection, edits: Edits) -> None:
    """Rows that swapped unique values cannot swap back in one update."""
    if len(edits.updates) < 2:
        return
    if not edits.table.cascades:
        edits.replace(edits.updates)
        edits.updates = []
    else:
        _retrace(connection, edits)


def _retrace(connection: Connection, edits: Edits) -> None:
    """Take the recorded updates back one by one, through the values at which rows stepped aside.

    Whatever fails is left to the main statement. No referenced column is set, so nothing cascades.
    """
    table, key = edits.table, edits.recorded.key
    referenced = {name for names in table.referenced for name in names}
    if not key or any(table.columns[name].generated for name in referenced):
        return
    free = [n for n in edits.recorded.columns if n not in referenced and n not in key]
    free = [name for name in free if not table.columns[name].always_identity]
    edits.widen(edits.updates)
    by_key = {tuple([each.row[name] for name in key]): each for each in edits.updates}
    for before, after in reversed(edits.recorded.each_update()):
        update = by_key.get(tuple([after[name] for name in key]))
        names = [name for name in free if before[name] != after[name]]
        if update is None or not names:
            continue
        with suppress(IntegrityError), connection.transaction():
            [(update.tid,)] = query(
                connection,
                f"UPDATE ONLY {table.name} AS t SET {_assignments(table, names)}"
                f" FROM {table.input(1, names)} WHERE t.ctid = $2::tid RETURNING t.ctid::text",
                json.dumps([record(None, before, names)]),
                update.tid,
            )
            update.row = update.row | {name: before[name] for name in names}
