"""Reads the answers to `survey`'s statements."""

import json
from functools import lru_cache
from typing import Final

Row = list[bytes | None]
Counts = tuple[int, int, int]  # rows inserted, updated and deleted
Tally = dict[bytes, Counts]  # by table's oid

_NONE: Final[Counts] = (0, 0, 0)
_COLON: Final = 0x3A
_ZERO: Final = 0x30
# The columns of `Queries.locked`.
_OID: Final = 1
_SCHEMA: Final = 2
_NAME: Final = 3
_EXCLUSIVE: Final = 4
_FILE: Final = 5
_COUNTS: Final = 6
_FAMILY: Final = 7


class Earlier:
    """A table as the catalog had it before the transaction's first write."""

    def __init__(
        self, oid: str, name: str, file: str, was_altered: bool, family: list[str | None] | None
    ) -> None:
        self.oid = oid.encode()
        self.name = name
        self.file = file.encode()
        self.was_altered = was_altered
        self.family = frozenset([each for each in family or [] if each])


_UNKNOWN: Final = Earlier("", "", "", False, None)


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
    return _number(text, 0), _number(text, 1), _number(text, 2)


def _number(text: bytes, field: int) -> int:
    """One of several with colons between them. Compiled, this is faster than int()."""
    number = 0
    for at in range(len(text)):
        if text[at] == _COLON:
            field -= 1
        elif field == 0:
            number = number * 10 + text[at] - _ZERO
    return number


def read_tally(text: bytes) -> Tally:
    entries = [entry.partition(b":") for entry in text.split(b",") if entry]
    return {oid: _read_counts(counts) for oid, _, counts in entries}


def _minus(counts: Counts, other: Counts) -> Counts:
    return counts[0] - other[0], counts[1] - other[1], counts[2] - other[2]


def less(tally: Tally, other: Tally) -> Tally:
    return {oid: _minus(counts, other.get(oid, _NONE)) for oid, counts in tally.items()}


def read_earlier(answer: str) -> list[Earlier]:
    return [Earlier(*each) for each in json.loads(answer)] if answer else []


def find_changes(
    locked: list[Row], earlier: list[Earlier], baseline: Tally, codec: str
) -> list[Change]:
    """The tables changed since the baseline. `locked` has a row for each lock on each table."""
    before = {each.oid: each for each in reversed(earlier)}
    tables: dict[bytes | None, Row] = {}
    for row in locked:
        if row[_EXCLUSIVE] == b"t" or row[_OID] not in tables:
            tables[row[_OID]] = row
    changes = []
    for row in tables.values():
        oid = row[_OID] or b""
        change = _change_in(row, before.get(oid, _UNKNOWN), baseline.get(oid, _NONE), codec)
        if change is not None:
            changes.append(change)
    return changes


def _change_in(row: Row, old: Earlier, baseline: Counts, codec: str) -> Change | None:
    schema, name, file = row[_SCHEMA] or b"", row[_NAME] or b"", row[_FILE] or b""
    if not (name or old.name) or schema == b"pgguard" or schema.startswith(b"pg_temp"):
        return None
    counts = _minus(_read_counts(row[_COUNTS] or b""), baseline) if name else _NONE
    is_exclusive = row[_EXCLUSIVE] == b"t" and bool(old.name)
    replaced = is_exclusive and bool(file) and (file != old.file or old.was_altered)
    names = _names(row[_FAMILY] or b"", codec)
    old_names = old.family if old.name else names
    moved = is_exclusive and names != old_names  # renamed, attached or detached
    if counts == _NONE and name and not replaced and not moved:
        return None
    kept = (max(counts[0], 0), max(counts[1], 0), max(counts[2], 0))
    shown = name.decode(codec, "replace") or old.name
    family = names if names is old_names else names | old_names
    change = Change(_number(row[_OID] or b"", 0), shown, kept, family)
    change.emptied = replaced or kept != counts
    change.dropped = not name
    return change


@lru_cache(maxsize=1024)
def _names(array: bytes, codec: str) -> frozenset[str]:
    names = json.loads(array.decode(codec, "replace")) if array else []
    return frozenset([name for name in names if name])
