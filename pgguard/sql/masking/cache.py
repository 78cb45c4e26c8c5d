"""Remembers rewrites by the shape of their text, so that other constants cost no parse."""

import re
from bisect import bisect_right
from typing import Final

from pgguard.sql.masking.rewriter import Rewrite
from pgguard.sql.masking.text import Part, Span
from pgguard.sql.shape import shape_of

MAX_BYTES: Final = 512 * 1024
_PART_BYTES: Final = 150
_MARK: Final = re.compile(rb"[\x01-\x03]")
_CONSTANT: Final = re.compile(rb"'[^']*(?:''[^']*)*'|\d+(?:\.\d+)?")

# So many bytes past the end of the nth constant, or past the start of the text for 0.
Place = tuple[int, int]


def _constant_ends(utf8: bytes, gaps: list[int]) -> list[int]:
    ends = [0]
    for gap in gaps:
        constant = _CONSTANT.match(utf8, ends[-1] + gap)
        assert constant is not None
        ends.append(constant.end())
    return ends


class _Template:
    def __init__(self, utf8: bytes, shape: bytes, rewrite: Rewrite) -> None:
        self._gaps = [len(each) for each in _MARK.split(shape)[:-1]]
        self._needs_fresh_tables = rewrite.needs_fresh_tables
        ends = _constant_ends(utf8, self._gaps)

        def place(offset: int) -> Place:
            index = bisect_right(ends, offset) - 1
            return index, offset - ends[index]

        self._parts: list[str | tuple[Place, Place]] = [
            each if isinstance(each, str) else (place(each.start), place(each.end))
            for each in rewrite.parts
        ]

    def fill(self, utf8: bytes) -> Rewrite:
        ends = _constant_ends(utf8, self._gaps) if self._parts else []
        parts: list[Part] = [
            p if isinstance(p, str) else Span(ends[p[0][0]] + p[0][1], ends[p[1][0]] + p[1][1])
            for p in self._parts
        ]
        return Rewrite(parts, self._needs_fresh_tables, False)


class Rewrites:
    """They hold for one set of tables. It starts afresh when full."""

    def __init__(self) -> None:
        self._by_text: dict[bytes, Rewrite] = {}
        self._by_shape: dict[bytes, _Template] = {}
        self._used = 0

    def get(self, utf8: bytes) -> Rewrite | None:
        known = self._by_text.get(utf8)
        if known is None and (template := self._by_shape.get(shape_of(utf8, True) or b"")):
            return template.fill(utf8)
        return known

    def put(self, utf8: bytes, rewrite: Rewrite) -> None:
        size = len(utf8) + sum([_PART_BYTES + len(each) for each in rewrite.parts])
        if size > MAX_BYTES:
            return
        if self._used + size > MAX_BYTES:
            self.clear()
        self._used += size
        shape = shape_of(utf8, True)
        if shape is None or shape is utf8 or rewrite.reads_numbers:
            self._by_text[utf8] = rewrite
        else:
            self._by_shape[shape] = _Template(utf8, shape, rewrite)

    def clear(self) -> None:
        self._by_text.clear()
        self._by_shape.clear()
        self._used = 0
