"""Reads the answers to `survey`'s statements."""

import json

Row = list[bytes | None]
Counts = tuple[int, int, int]  # rows inserted, updated and deleted
Tally = dict[bytes, Counts]  # by table's oid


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
    return {oid: _minus(counts, other.get(oid, (0, 0, 0))) for oid, counts in tally.items()}


def find_changes(
    locked: list[Row], earlier: list[Row], baseline: Tally, codec: str
) -> list[Change]:
    """The tables changed since the baseline, given the rows of `Queries`."""
    before = {row[0]: [value or b"" for value in row[1:]] for row in reversed(earlier)}
    changes = []
    for row in locked:
        oid, kind, schema, name, exclusive, file, counted, family = [v or b"" for v in row[1:]]
        old_name, old_file, was_altered, old_family = before.get(oid, [b"", b"", b"", b""])
        if not oid or schema == b"pgguard" or schema.startswith(b"pg_temp"):
            continue
        counts = _minus(_read_counts(counted), baseline.get(oid, (0, 0, 0))) if kind else (0, 0, 0)
        has_file = bool(kind and file and old_file)
        replaced = has_file and exclusive == b"t" and (file != old_file or was_altered == b"t")
        dropped = not kind and bool(old_name)
        if not (any(counts) or replaced or dropped):
            continue
        names = _names(family, codec) + _names(old_family, codec)
        kept = (max(counts[0], 0), max(counts[1], 0), max(counts[2], 0))
        change = Change(
            int(oid), (name or old_name).decode(codec, "replace"), kept, frozenset(names)
        )
        change.emptied = replaced or kept != counts
        change.dropped = dropped
        changes.append(change)
    return changes


def _names(array: bytes, codec: str) -> list[str]:
    return [name for name in json.loads(array.decode(codec, "replace")) if name] if array else []
