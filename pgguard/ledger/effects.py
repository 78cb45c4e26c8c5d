"""What a transaction did to each table: from the journal if it can tell, else from the counters."""

from pgguard.ledger.changes import Change, Counts
from pgguard.ledger.journal_calls import Summary, TableSummary


class Effect:
    """`exact` counts are the journal's, and net. Others are the server's, and an upper bound."""

    def __init__(self, oid: int, name: str, counts: Counts, exact: bool) -> None:
        self.oid = oid
        self.name = name  # qualified, and quoted where SQL needs it
        self.inserted, self.updated, self.deleted = counts
        self.rows = counts[0] + counts[1] + counts[2]
        self.exact = exact
        self.columns: list[str] = []  # that the updates changed; empty when that is not known
        self.family: frozenset[str] = frozenset()  # these three are as in `Change`
        self.emptied = False
        self.dropped = False

    def changes_anything(self) -> bool:
        """False for rows that were written, and are in the end as they were."""
        return self.rows > 0 or self.emptied or self.dropped

    def by_action(self) -> dict[str, int]:
        counts = {"insert": self.inserted, "update": self.updated, "delete": self.deleted}
        return {action: rows for action, rows in counts.items() if rows}


def find_effects(summary: Summary | None, changes: list[Change]) -> list[Effect]:
    """One for each table that was written and not rolled back, in order of name."""
    tables = [] if summary is None else summary.tables
    recorded = {table.oid: table for table in tables if table.recorded}
    effects = {oid: _recorded(table) for oid, table in recorded.items() if any(table.gross)}
    for change in changes:
        if change.oid not in recorded:
            effects[change.oid] = Effect(change.oid, change.name, change.counts, False)
        if (effect := effects.get(change.oid)) is not None:
            effect.family = change.family
            effect.emptied = change.emptied and not effect.exact
            effect.dropped = change.dropped
    return sorted(effects.values(), key=lambda effect: effect.name)


def written_among(tables: tuple[str, ...], effects: list[Effect]) -> list[str]:
    """A table counts when one of its partitions or children was written."""
    return [table for table in tables if any(table in each.family for each in effects)]


def _recorded(table: TableSummary) -> Effect:
    inserted, updated, deleted = table.net
    # With no key to pair its images by, an update has netted to an insert and a delete.
    unpaired = max(0, min(inserted - table.gross[0], deleted - table.gross[2]))
    counts = (inserted - unpaired, updated + unpaired, deleted - unpaired)
    effect = Effect(table.oid, table.name, counts, True)
    if not unpaired:
        effect.columns = table.columns
    return effect
