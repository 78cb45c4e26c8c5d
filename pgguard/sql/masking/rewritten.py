"""A rewrite, which serves every text of its shape, and the text that it gives."""

import re
from bisect import bisect_right
from typing import Final

from pgguard.sql.masking.text import Part
from pgguard.sql.shape import shape_of

CACHE_BYTES: Final = 512 * 1024
_PIECE_BYTES: Final = 200
_MARK: Final = re.compile(rb"[\x01-\x03]")
_CONSTANT: Final = re.compile(rb"'[^']*(?:''[^']*)*'|\d+(?:\.\d+)?")


class Piece:
    """Added SQL, then a stretch of the client's text.

    Each end of that is so many bytes past the nth constant, or for 0 past the start.
    """

    def __init__(self, added: bytes, start: int, end: int, constant_ends: list[int]) -> None:
        self.added = added
        self.first = bisect_right(constant_ends, start) - 1
        self.start = start - constant_ends[self.first]
        self.last = bisect_right(constant_ends, end) - 1
        self.end = end - constant_ends[self.last]


class Rewrite:
    def __init__(
        self,
        utf8: bytes,
        parts: list[Part],
        *,
        needs_fresh_tables: bool,
        counts_columns: bool,
        reads_numbers: bool,
    ) -> None:
        self.needs_fresh_tables = needs_fresh_tables  # it would differ if a table gained a column
        self.counts_columns = counts_columns  # it fails to parse if a masked table has done so
        shape = None if reads_numbers else shape_of(utf8, True)
        self.key = utf8 if shape is None else shape
        self._gaps = [] if shape is None else [len(each) for each in _MARK.split(shape)[:-1]]
        self.pieces: list[Piece] = []  # none when the text can go as it is
        ends = self.constant_ends(utf8)
        added = ""
        for part in parts:
            if isinstance(part, str):
                added += part
            else:
                self.pieces.append(Piece(added.encode(), part.start, part.end, ends))
                added = ""

    def constant_ends(self, utf8: bytes) -> list[int]:
        ends = [0]
        for gap in self._gaps:
            constant = _CONSTANT.match(utf8, ends[-1] + gap)
            assert constant is not None
            ends.append(constant.end())
        return ends


class Rewritten:
    """A client's text, in UTF-8, with its rewrite."""

    def __init__(self, utf8: bytes, rewrite: Rewrite) -> None:
        self._utf8 = utf8
        self._pieces = rewrite.pieces
        self._ends = rewrite.constant_ends(utf8)

    def text(self) -> bytes:
        ends = self._ends
        parts: list[bytes] = []
        for each in self._pieces:
            parts.append(each.added)
            parts.append(self._utf8[ends[each.first] + each.start : ends[each.last] + each.end])
        return b"".join(parts)

    def original_position(self, position: int) -> int:
        """In characters from 1; 0 for a place in added SQL."""
        offset = len(self.text().decode()[: position - 1].encode())
        for each in self._pieces:
            offset -= len(each.added)
            if offset < 0:
                return 0
            start = self._ends[each.first] + each.start
            size = self._ends[each.last] + each.end - start
            if offset < size:
                return len(self._utf8[: start + offset].decode()) + 1
            offset -= size
        return len(self._utf8.decode()) + 1


class Rewrites:
    """A cache for one set of tables. It starts afresh when full."""

    def __init__(self) -> None:
        self._known: dict[bytes, Rewrite] = {}
        self._used = 0

    def get(self, utf8: bytes) -> Rewrite | None:
        """No text can pose as a shape: a control character outside a constant does not parse."""
        known = self._known.get(utf8)
        return self._known.get(shape_of(utf8, True) or b"") if known is None else known

    def put(self, rewrite: Rewrite) -> None:
        size = len(rewrite.key) + sum([_PIECE_BYTES + len(each.added) for each in rewrite.pieces])
        if self._used + size > CACHE_BYTES:
            self.clear()
        if size <= CACHE_BYTES:
            self._used += size
            self._known[rewrite.key] = rewrite

    def clear(self) -> None:
        self._known.clear()
        self._used = 0
