"""Whether the journal holds all that `pgguard undo` needs."""

from typing import Final

from pgguard.evidence.model import Evidence, Precision

MAX_ROWS: Final = 100_000
MAX_BYTES: Final = 256 << 20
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
    if evidence.rows() > MAX_ROWS:
        return f"it changed more than {MAX_ROWS:,} rows"
    if evidence.journal_bytes > MAX_BYTES:
        return f"its rows take more than {MAX_BYTES >> 20} MiB"
    return None if evidence.journal_rows else NOTHING_RECORDED
