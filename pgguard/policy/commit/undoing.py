"""Whether an undo that is run at once would succeed."""

from typing import Final

from pgguard.evidence.model import Evidence, Precision

# pgguard.journal_bar() knows these words, and lets such an undo be tried.
MAY_BE_REFUSED: Final = "an undo may be refused by "
NOTHING_RECORDED: Final = "it changed no row that the journal could record"


def why_not_undoable(evidence: Evidence) -> str | None:
    """The reason follows "because"."""
    if evidence.unrecorded:
        return evidence.unrecorded
    for table in evidence.tables:
        if table.is_ignored:
            continue
        if table.is_foreign and table.is_written:
            return f"it wrote to the foreign table {table.name}"
        if table.precision is Precision.REPORTED and table.is_watched:
            continue  # an estimate
        if table.precision is not Precision.EXACT and table.is_written:
            fault = "was altered after this transaction began"
            return f"{table.name} {fault if table.is_watched else 'is not watched'}"
    for table in evidence.tables:
        if table.undo_obstacle:
            return MAY_BE_REFUSED + table.undo_obstacle
    return None if evidence.journal_rows else NOTHING_RECORDED
