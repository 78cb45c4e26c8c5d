"""Lays a row's two images side by side."""

from collections.abc import Mapping, Sequence
from typing import Final, NamedTuple

CONTEXT_COLUMNS: Final = 1

Image = Mapping[str, str | None]


class Cell(NamedTuple):
    column: str
    before: str | None
    after: str | None


class Row(NamedTuple):
    action: str
    key: list[Cell]
    context: list[Cell]  # unchanged, to tell which row it is
    cells: list[Cell]  # what an update changed, or all the rest of any other row


def compared(row: Mapping[str, Image | None], columns: Sequence[str], key: Sequence[str]) -> Row:
    before, after = row.get("before"), row.get("after")
    action = "insert" if before is None else "delete" if after is None else "update"
    old, new = before or after or {}, after or before or {}
    cells = [Cell(name, old.get(name), new.get(name)) for name in columns if name in old]
    keys = [each for each in cells if each.column in key and each.before == each.after]
    rest = [each for each in cells if each not in keys]
    if action != "update":
        return Row(action, keys, [], rest)
    same = [each for each in rest if each.before == each.after and each.before is not None]
    changed = [each for each in rest if each.before != each.after]
    return Row(action, keys, same[:CONTEXT_COLUMNS], changed)
