"""The server's counts of changed rows, which hold earlier transactions until they are flushed."""

from typing import Final

import msgspec

from pgguard.evidence.model import NO_ROWS, Counts

Tally = dict[int, Counts]  # by table's oid

_DECODE: Final = msgspec.json.Decoder(list[tuple[int, int, int, int]]).decode


def read_tally(answer: bytes) -> Tally:
    rows: list[tuple[int, int, int, int]] = _DECODE(answer) if answer else []
    return {oid: (inserted, updated, deleted) for oid, inserted, updated, deleted in rows}


def minus(counts: Counts, other: Counts) -> Counts:
    return counts[0] - other[0], counts[1] - other[1], counts[2] - other[2]


def less(tally: Tally, other: Tally) -> Tally:
    return {oid: minus(counts, other.get(oid, NO_ROWS)) for oid, counts in tally.items()}
