"""Gathers writes that differ only in their constants, so that none is lost among hundreds."""

import re
from typing import Final

from pgguard.approvals.reading import Write
from pgguard.sql import lexer

MAX_LENGTH: Final = 64 * 1024  # a longer statement stands alone
_CONSTANTS: Final = (lexer.STRING, lexer.ESCAPE_STRING, lexer.NUMBER)
_DESTRUCTIVE: Final = re.compile(r"\b(?:DELETE|DROP|TRUNCATE)\b", re.IGNORECASE)
# In any other statement, such as DO, a string may be code.
_PLAIN: Final = re.compile(rb"\s*(?:INSERT|UPDATE|DELETE|MERGE|WITH|SELECT|CALL)\b", re.IGNORECASE)


def alike(writes: list[Write]) -> list[list[Write]]:
    """In the order in which each kind first runs."""
    groups: dict[object, list[Write]] = {}
    for write in writes:
        groups.setdefault((_shape(write.text), *write.scope.items()), []).append(write)
    return list(groups.values())


def worst(groups: list[list[Write]], most: int) -> list[list[Write]]:
    """At most so many, in their order. Those that delete or drop are the last to be left out."""
    places = sorted(range(len(groups)), key=lambda n: not _DESTRUCTIVE.search(groups[n][0].text))
    return [groups[place] for place in sorted(places[:most])]


def _shape(sql: str) -> bytes:
    text = sql.encode(errors="backslashreplace")
    if len(text) > MAX_LENGTH or not _PLAIN.match(text):
        return text
    parts, position = [], 0
    for kind, start, end in lexer.tokens(text):
        if kind in _CONSTANTS:
            parts.append(text[position:start])
            position = end
    return b"\0".join([*parts, text[position:]])
