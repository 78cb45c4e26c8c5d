"""Adds to the evidence of rows what the catalog and the statements' texts show."""

from collections.abc import Iterable
from typing import Final

from pgguard.evidence.answers import Families, Target
from pgguard.evidence.catalog import Catalog, History
from pgguard.evidence.model import NO_ROWS, Evidence, Loss, Precision, TableEffect
from pgguard.sql.facts import Name, Statement, Sweep

Tagged = tuple[Statement, int]  # and the rows that its tag reported, or -1

_ACTIONS: Final = {"INSERT": 0, "COPY": 0, "UPDATE": 1, "MERGE": 1, "DELETE": 2}


def add_catalog(
    evidence: Evidence, catalog: Catalog, outlasted: set[int], runs: list[Tagged]
) -> None:
    evidence.losses = catalog.losses(outlasted)
    evidence.has_unknown_drop = catalog.has_unknown_drop
    truncated = {loss.oid for loss in evidence.losses if loss.is_truncation}
    lossy = {loss.oid for loss in evidence.losses}
    tables = {table.oid: table for table in evidence.tables}
    for oid, table in tables.items():
        table.is_new = oid in catalog.new
    for oid, history in catalog.histories.items():
        if history.first.kind not in "rpf":
            continue
        emptied = (history.is_replaced or oid in truncated) and not history.is_gone
        is_redefined = history.is_redefined() or oid in lossy
        if oid not in tables and (emptied or is_redefined):
            tables[oid] = TableEffect(oid, history.last.name, NO_ROWS, Precision.COUNTED)
            is_moved = history.first.names() != history.last.names()
            tables[oid].is_written = emptied or history.is_gone or is_moved
        if (known := tables.get(oid)) is not None:
            known.family = history.first.names() | history.last.names()
            # Or a rename could have any table ignored.
            known.is_ignored &= history.first.names() == history.last.names()
            known.emptied = emptied
            known.dropped = history.is_gone
            known.is_redefined = is_redefined
    _note_fills(tables, catalog, runs)
    evidence.tables = sorted(tables.values(), key=lambda table: table.name)
    evidence.unrecorded = _describe_ddl(catalog)


def _note_fills(tables: dict[int, TableEffect], catalog: Catalog, runs: list[Tagged]) -> None:
    """A parent's tag counts the rows of all its partitions, so each draws on what is left of it."""
    left = [rows for _, rows in runs]
    for oid, history in catalog.histories.items():
        table, added = tables.get(oid), history.added_columns()
        names = {each.name for each in history.last.names()}
        for at, (statement, _) in enumerate(runs):
            fills = statement.assigns and added.issuperset(statement.assigns)
            if table is not None and fills and statement.targets[0].name in names:
                taken = max(0, min(left[at], table.updated - table.filled))
                table.filled += taken
                left[at] -= taken


def _describe_ddl(catalog: Catalog) -> str:
    touched = [each for each in catalog.histories.values() if each.is_touched]
    # pgguard alters a sequence itself ahead of a setval().
    standing = [*catalog.new.values(), *[each.last for each in touched if each.last.kind != "S"]]
    if catalog.has_unknown_drop or any(each.is_gone for each in touched):
        return "it dropped or rebuilt a relation"
    if not standing:
        return ""
    named = min(standing, key=lambda each: (each.kind not in "rp", each.kind == "t", each.name))
    return f"{named.name} was created, altered, truncated or locked"


def add_large_objects(evidence: Evidence, counters_before: str, counters_now: str) -> None:
    """By any route, such as lo_manage. To fill a new one page by page only inserts."""
    if counters_before.split()[-2:] != counters_now.split()[-2:]:
        evidence.large_objects = large_objects()
        evidence.unrecorded = evidence.unrecorded or "it overwrote or removed a large object"


def large_objects() -> Loss:
    loss = Loss("overwrite or remove large objects")
    loss.subject, loss.why_lost = "the contents of large objects", "pgguard keeps no large objects"
    return loss


def add_families(evidence: Evidence, families: Families, catalog: Catalog | None) -> None:
    members = dict(families)
    for table in evidence.tables:
        names = set(table.family)
        for oid, parts in members.get(table.oid, []):
            if parts is not None:
                name = Name(*parts)
                names |= {name} if catalog is None else catalog.former_names(oid, name)
        table.family = frozenset(names)


def count_foreign_rows(evidence: Evidence, runs: list[Tagged]) -> None:
    """`runs` are all of the transaction's writes. Their tags tell, if they show every route."""
    if not all(each.plain and rows >= 0 and len(each.targets) == 1 for each, rows in runs):
        return
    for table in evidence.tables:
        own = [run for run in runs if _is_named(table, run[0].targets[0])]
        if table.is_foreign and own:
            counts = counts_of(own)
            table.inserted, table.updated, table.deleted = counts
            table.rows = sum(counts)
            table.precision = Precision.REPORTED
            table.is_written = table.rows > 0


def _is_named(table: TableEffect, name: Name) -> bool:
    return f".{table.name}".replace('"', "").endswith(f".{name}".replace('"', ""))


def counts_of(runs: Iterable[Tagged]) -> tuple[int, int, int]:
    counts = [0, 0, 0]
    for statement, rows in runs:
        counts[_ACTIONS.get(statement.command, 1)] += max(rows, 0)
    return counts[0], counts[1], counts[2]


def add_sweep(evidence: Evidence, sweep: Sweep, target: Target, catalog: Catalog | None) -> None:
    """A statement with no WHERE is a loss only if rows from before the transaction changed."""
    if target.is_temporary and target.is_table:
        return
    reached = {each.oid for each in target.reached}
    history = None if catalog is None else catalog.histories.get(target.oid)
    loss = Loss(f"{sweep.verb} every row of {target.name}")
    loss.swept = [
        table
        for table in evidence.tables
        # Nothing says which tables a view leads to.
        if not table.is_new and (table.oid in reached or not target.is_table)
        if _is_swept(table, sweep.verb) and not _fills_new_columns(target, history)
    ]
    if loss.swept and all(each.words != loss.words for each in evidence.losses):
        evidence.losses.append(loss)


def _is_swept(table: TableEffect, verb: str) -> bool:
    if table.precision is Precision.UNKNOWN or table.emptied:
        return True  # a truncation or a rewrite has set the counters back
    # Rows that were deleted and inserted again, or that moved, are netted as the other action.
    if table.precision is Precision.EXACT or verb != "delete":
        return table.updated + table.deleted > 0
    return table.deleted > 0


def _fills_new_columns(target: Target, history: History | None) -> bool:
    return history is not None and (target.first_column or 0) > history.first.last_column
