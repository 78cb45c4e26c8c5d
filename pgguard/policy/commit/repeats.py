"""Whether the same text, sent again, would compound what its earlier run did."""

from pgguard.evidence.model import Evidence, Precision


def compounds(evidence: Evidence, shares: dict[int, float], accumulates: bool) -> bool:
    """True if most of its changes take that run's rows further, or insert its values again.

    `shares` is the part of each table's rows that does so, where the journal has compared the two
    runs. Elsewhere only counts are known: a deleted row cannot be the same one, an insert is taken
    for a repeat, and so is an update if the text `accumulates`, as `balance + 25` does.
    """
    further = others = 0.0
    moves_on = False  # it updates or deletes rows which that run did not
    for table in evidence.tables:
        share = shares.get(table.oid) if table.precision is Precision.EXACT else None
        if table.precision is Precision.UNKNOWN:
            further += 1
        elif share is None:
            further += table.inserted + (table.updated if accumulates else 0)
            others += table.deleted
            moves_on = moves_on or table.deleted > 0
        else:
            further += share * table.rows
            others += (1 - share) * table.rows
            moves_on = moves_on or (share < 1 and table.updated + table.deleted > 0)
    # Half and half, a new row is likely the trail that a trigger keeps of the change beside it.
    return further > others or (further == others > 0 and not moves_on)
