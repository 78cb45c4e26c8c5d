"""An undo from start to end, in one transaction, over a connection in autocommit."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, Final

from pgguard.undo import history, triggers
from pgguard.undo.edits import Edits
from pgguard.undo.images import Change
from pgguard.undo.model import (
    Conflict,
    Conflicts,
    Connection,
    Progress,
    Report,
    Result,
    State,
    Step,
    TablePlan,
    UndoError,
    Work,
)
from pgguard.undo.recorded import Recorded
from pgguard.undo.sequences import Sequences
from pgguard.undo.tables import Table, lock_table, query
from pgguard.undo.writing import Counters, write

MAX_CONFLICTS_LISTED: Final = 100
# Writers queue behind an undo that waits for a table, so it does not wait long. Values are printed
# as the journal's recorders print them, and read back in the same way. The memory keeps the
# most rows that one transaction may record from spilling to disk.
SETTINGS: Final = """
    SET LOCAL lock_timeout = '5s'; SET LOCAL row_security = off; SET LOCAL jit = off;
    SET LOCAL client_encoding = 'UTF8'; SET LOCAL IntervalStyle = postgres;
    SET LOCAL TimeZone = 'UTC'; SET LOCAL extra_float_digits = 3; SET LOCAL bytea_output = hex;
    SET LOCAL lc_monetary = 'C'; SET LOCAL quote_all_identifiers = off; SET LOCAL array_nulls = on;
    SET LOCAL xmloption = content; SET LOCAL pgguard.journal = on; SET CONSTRAINTS ALL IMMEDIATE;
    SET LOCAL work_mem = '64MB'
"""

Layouts = dict[str, dict[str, Any]]  # by recorded oid


class _Rehearsed(Exception):
    """Rolls the transaction back."""


def plan(
    connection: Connection,
    work: Sequence[Work],
    keep: Sequence[str] = (),
    report: Report | None = None,
) -> Result:
    """What `apply` would do. It does it and rolls back, so it meets every conflict and lock."""
    return _run(_Undo(connection, keep, report), work, commit=False)


def apply(
    connection: Connection,
    work: Sequence[Work],
    keep: Sequence[str] = (),
    report: Report | None = None,
) -> Result:
    """Undo all of the work, newest first, or change nothing.

    `keep` holds patterns for columns to leave as they are: column, table.column or
    schema.table.column.
    """
    return _run(_Undo(connection, keep, report), work, commit=True)


def _run(undo: "_Undo", work: Sequence[Work], commit: bool) -> Result:
    result = undo.result
    try:
        with history.transaction(undo.connection):
            undo.run(work)
            if not result.steps:
                return result
            if not commit:
                raise _Rehearsed
            undo.sequences.advance()
            result.receipt = undo.seal()
        result.state = State.UNDONE
    except _Rehearsed:
        result.state = State.READY
    except Conflicts as found:
        result.state = State.CONFLICT
        result.conflicts = found.conflicts[:MAX_CONFLICTS_LISTED]
        result.conflict_count = len(found.conflicts)
    return result


class _Undo:
    def __init__(self, connection: Connection, keep: Sequence[str], report: Report | None) -> None:
        self.connection = connection
        self.result = Result()
        self.sequences = Sequences(connection)
        self._keep = keep
        self._report = report or (lambda _: None)
        self._tables: dict[int, Table] = {}
        self._progress = Progress("reading", 0, 0, 0, 0)

    def run(self, wanted: Sequence[Work]) -> None:
        query(self.connection, SETTINGS)
        pending = self._hold(wanted)
        self._lock_tables(pending)
        self._check_keep([layouts for _, layouts in pending])
        with triggers.switched_off(self.connection, list(self._tables)) as self.result.triggers:
            counters = Counters(self.connection)
            for number, (work, layouts) in enumerate(pending, 1):
                self._progress = Progress("reading", number, len(pending), 0, 0)
                self._step(work, layouts, counters)
        self.sequences.check()

    def seal(self) -> dict[str, Any]:
        unwatched = [table.name for table in self._tables.values() if not table.watched]
        [(receipt,)] = self.connection.execute(
            "SELECT pgguard.journal_seal_undo(%s, %s)",
            [
                [step.work.id for step in self.result.steps],
                f"{unwatched[0]} is not watched" if unwatched else None,
            ],
        )
        return dict(receipt)

    def _hold(self, wanted: Sequence[Work]) -> list[tuple[Work, Layouts]]:
        ids = [work.id for work in wanted]
        held = dict(self.connection.execute("SELECT * FROM pgguard.journal_hold(%s)", [ids]))
        for work in wanted:
            if work.id not in held:
                raise UndoError("unknown", f"{work.receipt_id} has been pruned from the journal")
        pending = []
        for name, layouts in held.items():
            # It may have been undone or pruned since it was found.
            work = next(
                w for w in history.search(self.connection, name=name, most=10) if w.id == name
            )
            if work.undone_by:
                self.result.already_undone.append(work)
            elif work.why_not:
                raise UndoError(
                    "not_undoable",
                    f"{work.receipt_id}, of {work.at.isoformat(' ')}, cannot be undone because"
                    f" {work.why_not}",
                )
            else:
                pending.append((work, layouts))
        return pending

    def _lock_tables(self, pending: list[tuple[Work, Layouts]]) -> None:
        for work, layouts in pending:
            for layout in layouts.values():
                oid = layout["relation"]
                table = oid and (self._tables.get(oid) or lock_table(self.connection, oid))
                if not table:
                    self.result.steps.append(_unchecked(work))
                    raise Conflicts([Conflict("schema", layout["name"], "the table is gone")])
                self._tables[oid] = table

    def _kept(self, layout: dict[str, Any], patterns: Sequence[str]) -> set[str]:
        table = self._tables[layout["relation"]].name.replace('"', "")
        return {
            name
            for name in filter(None, [*layout["now"], *layout["columns"]])
            for pattern in patterns
            if fnmatchcase(f".{table}.{name}", f"*.{pattern}")
        }

    def _check_keep(self, layouts: list[Layouts]) -> None:
        """A misspelt column would be reverted, against the user's wish."""
        tables = [layout for each in layouts for layout in each.values()]
        for pattern in self._keep:
            if tables and not any(self._kept(layout, [pattern]) for layout in tables):
                raise UndoError("bad_keep", f"no table of this work has a column {pattern} to keep")
        for layout in tables:
            table = self._tables[layout["relation"]]
            if kept := self._kept(layout, self._keep).intersection(table.key):
                raise UndoError(
                    "bad_keep",
                    f"{min(kept)} is in the primary key of {table.name}: it cannot be kept",
                )

    def _step(self, work: Work, layouts: Layouts, counters: Counters) -> None:
        self.result.steps.append(_unchecked(work))
        self._begin("reading", sum(t.inserted + t.updated + t.deleted for t in work.tables))
        changes: dict[int, list[Change]] = defaultdict(list)
        images = self.connection.execute("SELECT * FROM pgguard.journal_images(%s)", [work.id])
        for oid, before, after in images:
            changes[oid].append((before, after))
        recorded = [
            Recorded(
                self._tables[layout["relation"]],
                layout,
                changes[int(oid)],
                self._kept(layout, self._keep),
            )
            for oid, layout in sorted(layouts.items(), key=lambda each: each[1]["name"])
        ]
        self.result.steps[-1] = Step(work, [each.plan() for each in recorded if each])

        total = sum(map(len, recorded))
        self._begin("checking", total)
        edits = [Edits(self.connection, each, self._advance) for each in recorded if each]
        if conflicts := [conflict for each in edits for conflict in each.conflicts]:
            raise Conflicts(conflicts)

        self._begin("writing", total)
        write(self.connection, edits, counters)
        for each in edits:
            self.sequences.note(each.table, [*each.inserts, *map(each.changes, each.updates)])
        self._advance(total)

    def _begin(self, stage: str, total: int) -> None:
        self._progress = replace(self._progress, stage=stage, done=0, total=total)
        self._report(self._progress)

    def _advance(self, rows: int) -> None:
        self._progress = replace(self._progress, done=self._progress.done + rows)
        self._report(self._progress)


def _unchecked(work: Work) -> Step:
    """From the stored counts, until its rows have been read."""
    return Step(
        work, [TablePlan(t.table, t.deleted, t.updated, t.inserted, []) for t in work.tables]
    )
