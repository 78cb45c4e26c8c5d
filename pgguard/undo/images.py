"""Rows as the journal prints them, and the net of a transaction's changes to one table."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Final

Values = tuple[str | None, ...]
Change = tuple[str | None, str | None]  # the images before and after

FIELD: Final = re.compile(r'(?:"((?:[^"]++|"")*+)"|([^,]*+)),')


def parse(image: str) -> Values:
    inner = image[1:-1]
    if '"' not in inner:
        return tuple([each or None for each in inner.split(",")])
    return tuple(
        [
            (each[2] or None)
            if each[1] is None
            else each[1].replace('""', '"').replace("\\\\", "\\")
            for each in FIELD.finditer(inner + ",")
        ]
    )


@dataclass
class Net:
    deleted: list[Values] = field(default_factory=list)
    inserted: list[Values] = field(default_factory=list)
    # Before and after, the latest first: the order in which they can give back unique values.
    # A field that is equal in both is unchanged, and need not hold the row's value.
    updated: list[tuple[Values, Values]] = field(default_factory=list)


def net(changes: list[Change], key: list[int]) -> Net:
    """As pgguard.journal_net(), with the key at the positions `key`."""
    gains = Counter([after for _, after in changes if after is not None])
    befores = [before for before, _ in changes if before is not None]
    gains.subtract(befores)
    removed = [
        parse(image) for image in reversed(dict.fromkeys(befores)) for _ in range(-gains[image])
    ]
    added = [parse(image) for image in gains.elements()]
    if not key:
        return Net(removed, added)
    by_key: dict[Values, tuple[list[Values], list[Values]]] = defaultdict(lambda: ([], []))
    for side, rows in enumerate((removed, added)):
        for row in rows:
            by_key[tuple([row[place] for place in key])][side].append(row)
    result = Net()
    for olds, news in by_key.values():
        before, after = _remaining(olds, news, key), _remaining(news, olds, key)
        if len(olds) > len(news):
            result.deleted.append(before)
        elif len(olds) < len(news):
            result.inserted.append(after)
        elif before != after:
            result.updated.append((before, after))
    return result


def _remaining(rows: list[Values], others: list[Values], key: list[int]) -> Values:
    """In each column, the value of one key's `rows` that `others` do not cancel."""
    if not rows or len(rows) == 1 >= len(others):
        return rows[0] if rows else ()
    values = []
    for place, first in enumerate(rows[0]):
        left = Counter([row[place] for row in rows]) - Counter([row[place] for row in others])
        values.append(first if place in key else next(iter(left), None))
    return tuple(values)
