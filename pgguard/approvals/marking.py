"""Marks where an old and a new value differ. The ledger has cut long ones to that stretch."""

import re
from difflib import SequenceMatcher
from typing import Annotated, Final, NamedTuple

import msgspec

SHORT: Final = 40  # values up to this length are read whole
CONTEXT: Final = 24  # characters kept on either side of a difference
MAX_WORDS: Final = 400  # past these, all from the first difference to the last is one
_WORD: Final = re.compile(r"\w+|\s+|.", re.DOTALL)

Count = Annotated[int, msgspec.Meta(ge=0, le=10**18)]


class Inside(msgspec.Struct):
    """Where two JSON values differ, as pgguard.journal_json_differences() gives it."""

    count: Count
    parts: Annotated[list[tuple[str, str | None, str | None]], msgspec.Meta(max_length=20)]


class Span(NamedTuple):
    text: str
    differs: bool


class Difference(NamedTuple):
    """A side is None for SQL's NULL or, with a path, for a key that is absent."""

    path: str
    before: list[Span] | None
    after: list[Span] | None


def differences(before: str | None, after: str | None, inside: Inside | None) -> list[Difference]:
    parts = inside.parts if inside and inside.parts else [("", before, after)]
    return [Difference(path, *_marked(old, new)) for path, old, new in parts]


def _marked(old: str | None, new: str | None) -> tuple[list[Span] | None, list[Span] | None]:
    if old is None or new is None or max(len(old), len(new)) <= SHORT:
        return _whole(old), _whole(new)
    a, b = _WORD.findall(old), _WORD.findall(new)
    before: list[Span] = []
    after: list[Span] = []
    i = j = 0
    for next_i, next_j, size in _matches(a, b):
        for spans, words in ((before, a[i:next_i]), (after, b[j:next_j])):
            if words:
                spans.append(Span("".join(words), True))
        i, j = next_i + size, next_j + size
        if same := "".join(a[next_i:i]):
            span = Span(_shortened(same, next_i + next_j > 0, (i, j) != (len(a), len(b))), False)
            before.append(span)
            after.append(span)
    return before, after


def _whole(text: str | None) -> list[Span] | None:
    return None if text is None else [Span(text, False)] * bool(text)


def _matches(a: list[str], b: list[str]) -> list[tuple[int, int, int]]:
    """Where each common run starts in both, and its length. The last one ends both."""
    head = _common(a, b)
    tail = _common(a[head:][::-1], b[head:][::-1])
    a_end, b_end = len(a) - tail, len(b) - tail
    middle = []
    if max(a_end, b_end) - head <= MAX_WORDS:
        blocks = SequenceMatcher(None, a[head:a_end], b[head:b_end], False).get_matching_blocks()
        middle = [(head + i, head + j, size) for i, j, size in blocks if size > 1]
    return [(0, 0, head), *middle, (a_end, b_end, tail)]


def _common(a: list[str], b: list[str]) -> int:
    unequal = (place for place, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(unequal, min(len(a), len(b)))


def _shortened(same: str, follows: bool, precedes: bool) -> str:
    start, end = same[:CONTEXT] * follows, same[-CONTEXT:] * precedes
    return same if len(same) <= len(start + end) + CONTEXT // 2 else f"{start}…{end}"
