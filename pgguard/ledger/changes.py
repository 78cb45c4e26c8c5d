"""Reads the answers to `survey`'s statements."""

import json
from functools import lru_cache
from typing import Final

Row = list[bytes | None]
Counts = tuple[int, int, int]  # rows inserted, updated and deleted
Tally = dict[bytes, Counts]  # by table's oid

_NONE: Final[Counts] = (0, 0, 0)
_UNKNOWN_EARLIER: Final = [b"", b"", b"", b""]


class Change:
    """What happened to one table."""

    def __init__(self, oid: int, name: str, counts: Counts, family: frozenset[str]) -> None:
        self.oid = oid
        self.name = name
        self.counts = counts
        self.rows = counts[0] + counts[1] + counts[2]
        self.family = family  # its names, and those of its ancestors, before and after
        self.emptied = False  # truncated or rewritten, so that no count of rows exists
        self.dropped = False


def _read_counts(text: bytes) -> Counts:
    inserted, updated, deleted = text.split(b":")
    return int(inserted), int(updated), int(deleted)


def read_tally(text: bytes) -> Tally:
    entries = [entry.partition(b":") for entry in text.split(b",") if entry]
    return {oid: _read_counts(counts) for oid, _, counts in entries}


def _minus(counts: Counts, other: Counts) -> Counts:
    return counts[0] - other[0], counts[1] - other[1], counts[2] - other[2]


def less(tally: Tally, other: Tally) -> Tally:
    return {oid: _minus(counts, other.get(oid, _NONE)) for oid, counts in tally.items()}


def find_changes(
    locked: list[Row], earlier: list[Row], baseline: Tally, codec: str
) -> list[Change]:
    """The tables changed since the baseline, given the rows of `Queries`."""
    before = {row[0]: [value or b"" for value in row[1:]] for row in reversed(earlier)}
    changes = []
    for row in locked:
        oid, schema, name, exclusive, file, counted, family = [value or b"" for value in row[1:8]]
        old_name, old_file, was_altered, old_family = before.get(oid, _UNKNOWN_EARLIER)
        if not (name or old_name) or schema == b"pgguard" or schema.startswith(b"pg_temp"):
            continue
        counts = _minus(_read_counts(counted), baseline.get(oid, _NONE)) if name else _NONE
        is_exclusive = exclusive == b"t" and bool(old_name)
        replaced = is_exclusive and bool(file) and (file != old_file or was_altered == b"t")
        names = _names(family, codec)
        old_names = _names(old_family, codec) if old_name else names
        moved = is_exclusive and names != old_names  # renamed, attached or detached
        if any(counts) or replaced or moved or not name:
            kept = (max(counts[0], 0), max(counts[1], 0), max(counts[2], 0))
            shown = (name or old_name).decode(codec, "replace")
            change = Change(int(oid), shown, kept, names | old_names)
            change.emptied = replaced or kept != counts
            change.dropped = not name
            changes.append(change)
    return changes


@lru_cache(maxsize=1024)
def _names(array: bytes, codec: str) -> frozenset[str]:
    names = json.loads(array.decode(codec, "replace")) if array else []
    return frozenset([name for name in names if name])
