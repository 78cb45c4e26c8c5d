"""Finds where the parts of a statement end, which its tree does not say, and replaces them."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property
from typing import Final, NamedTuple

from pgguard.sql import lexer

_PLAIN: Final = re.compile(rb"[\w$\x80-\xff]+|\S")
_OPENS: Final = frozenset((b"(", b"[", b"case"))
_CLOSES: Final = frozenset((b")", b"]", b"end"))
# Reserved words that start another clause, unless they follow one of `_GOES_ON`.
CLAUSES: Final = frozenset(
    b", ; from where returning group having window order limit offset fetch for union intersect"
    b" except on into when then".split()
)
CONDITIONS: Final = CLAUSES | frozenset(
    b"and or join inner left right full cross natural using with".split()
)
_GOES_ON: Final = frozenset(((b"distinct", b"from"), (b"within", b"group"), (b"collation", b"for")))


class Span(NamedTuple):
    """Bytes of the client's text."""

    start: int
    end: int


Part = str | Span


class Text:
    """A statement in UTF-8. Its tokens go by their numbers."""

    def __init__(self, utf8: bytes) -> None:
        self.utf8 = utf8
        self._edits: list[tuple[Span, list[Part]]] = []

    @cached_property
    def _tokens(self) -> list[Span]:
        text = self.utf8
        found: list[Span] = []
        position = 0
        for kind, start, end in [*lexer.tokens(text), (lexer.LINE_COMMENT, len(text), len(text))]:
            found += [Span(*each.span()) for each in _PLAIN.finditer(text, position, start)]
            position = end
            if kind == lexer.QUOTED_NAME and text[max(start - 1, 0) : start] == b'"':
                start = found.pop().start
            elif kind == lexer.QUOTED_NAME and text[max(start - 2, 0) : start].lower() == b"u&":
                del found[-2:]
                start -= 2
            if kind not in (lexer.LINE_COMMENT, lexer.BLOCK_COMMENT):
                found.append(Span(start, end))
        return found

    def at(self, offset: int) -> int:
        return bisect_left(self._tokens, (offset, 0))

    def word(self, index: int) -> bytes:
        """In lower case. A name that only looks like a keyword is `?`, and past the end is `;`."""
        if index >= len(self._tokens):
            return b";"
        word = self._spelling(index)
        if index and word.isalpha() and self._spelling(index - 1) in (b".", b"as"):
            return b"?"
        return word

    def _spelling(self, index: int) -> bytes:
        start, end = self._tokens[index]
        return self.utf8[start : min(end, start + 16)].lower()

    def span(self, first: int, past: int) -> Span:
        return Span(self._tokens[first].start, self._tokens[past - 1].end)

    def past_name(self, first: int) -> int:
        """Past a dotted name."""
        while self.word(first + 1) == b".":
            first += 2
        return first + 1

    def until(self, index: int, stops: frozenset[bytes]) -> int:
        """The first of `stops` that is outside all brackets, or the bracket that closes on them."""
        depth = 0
        while (word := self.word(index)) != b";":
            if not depth and word in stops and (self.word(index - 1), word) not in _GOES_ON:
                break
            depth += (word in _OPENS) - (word in _CLOSES)
            if depth < 0:
                break
            index += 1
        return index

    def past_brackets(self, opening: int) -> int:
        return self.until(opening + 1, frozenset()) + 1

    def listed(self, opening: int) -> Iterator[Span]:
        """The items between a bracket and its partner."""
        index = opening
        while index == opening or self.word(index) == b",":
            first, index = index + 1, self.until(index + 1, frozenset((b",",)))
            yield self.span(first, index)

    def balanced(self, first: int, past: int) -> Span:
        """These tokens, with the parentheses next to them that they leave unmatched."""
        depth = lowest = 0
        for index in range(first, past):
            word = self.word(index)
            depth += (word == b"(") - (word == b")")
            lowest = min(lowest, depth)
        return self.span(first + lowest, past + depth - lowest)

    def replace(self, span: Span, *parts: Part) -> None:
        """A Span among the parts lies within `span`, and keeps the edits made to it earlier."""
        self._edits.append((span, list(parts)))

    def parts(self) -> list[Part]:
        """The new text; empty if nothing was replaced."""
        # The outer one first, which of two in one place is the later.
        edits = sorted(self._edits, key=lambda edit: (-edit[0].start, edit[0].end))[::-1]
        starts = [span.start for span, _ in edits]

        def render(span: Span, index: int) -> Iterator[Part]:
            position = span.start
            while (index := max(index, bisect_left(starts, position))) < len(edits):
                replaced, parts = edits[index]
                index += 1
                if replaced.start >= span.end:
                    break
                if replaced.end <= span.end:
                    yield Span(position, replaced.start)
                    for part in parts:
                        yield from render(part, index) if isinstance(part, Span) else [part]
                    position = replaced.end
            yield Span(position, span.end)

        return list(render(Span(0, len(self.utf8)), 0)) if edits else []
