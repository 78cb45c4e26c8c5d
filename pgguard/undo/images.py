"""Rows as the journal prints them, and the net of a transaction's changes to one table."""

import re
from collections import Counter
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
    updated: list[tuple[Values, Values]] = field(default_factory=list)


def net(changes: list[Change], key: list[int]) -> Net:
    """Equal images cancel, and the rest pair by the values at the positions `key`."""
    gains = Counter([after for _, after in changes if after is not None])
    befores = [before for before, _ in changes if before is not None]
    gains.subtract(befores)
    removed = [
        parse(image) for image in reversed(dict.fromkeys(befores)) for _ in range(-gains[image])
    ]
    added = [parse(image) for image in gains.elements()]
    if not key:
        return Net(removed, added)
    result = Net()
    by_key = {tuple([row[place] for place in key]): row for row in added}
    for row in removed:
        after = by_key.pop(tuple([row[place] for place in key]), None)
        if after is None:
            result.deleted.append(row)
        else:
            result.updated.append((row, after))
    result.inserted = list(by_key.values())
    return result
