"""Keeps the parse tree of a long text small.

A tree takes a few hundred times the memory of its text, and nearly all of a long text is lists of
constants, which bear on no fact. So those are blanked out, and what remains is limited.
"""

import re
from itertools import islice
from typing import Final

from pgguard.sql import lexer
from pgguard.sql.limits import MAX_TOKENS, TooLargeError

LONG_TEXT: Final = 64 * 1024

# Every repeat is bounded, since the matcher keeps a frame for each turn.
_CONSTANT: Final = rb"""\s* (?:
      -?\d+(?:\.\d+)?(?:e[+-]?\d+)? | \$\d+ | null | true | false | default
    | (?:'[^']*'){1,999} | e'[^'\\]*(?:(?:\\.|'')[^'\\]*){0,999}'
  ) (?:::[a-z]\w*)? \s*"""
# A whole item of a list, with the comma before it: a constant, or a row of them.
_ITEM: Final = rb",(?: %b | \s*\( %b (?:,%b){0,1600} \)\s* ) (?=[,);]|\Z)" % ((_CONSTANT,) * 3)
_FLAGS: Final = re.VERBOSE | re.IGNORECASE | re.DOTALL
# A few items stay, since the first of a list can matter, as the arguments of set_config do.
_KEPT: Final = re.compile(rb"(?:::[a-z]\w*)? \s* (?:\)\s*)? (?:%b){1,3}" % _ITEM, _FLAGS)
_DROPPED: Final = re.compile(rb"(?:%b){1,64}" % _ITEM, _FLAGS)
_TOKEN: Final = re.compile(rb"[\w\x80-\xff]+|[^\s,;()]")


def thin(text: bytes) -> bytes:
    """The text with spaces in place of the constants that only lengthen a list."""
    thinned = bytearray(text)
    position = count = 0
    while token := next(lexer.tokens(text, position), None):
        _, start, end = token
        count = _count(count + 1, text, position, start)
        position = end
        # First the rest of the constant's own row, then the rows after it.
        while kept := _KEPT.match(text, position):
            count += text.count(b",", position, kept.end())
            position = kept.end()
            while dropped := _DROPPED.match(text, position):
                thinned[position : dropped.end()] = b" " * (dropped.end() - position)
                position = dropped.end()
    _count(count, text, position, len(text))
    return bytes(thinned)


def _count(count: int, text: bytes, start: int, end: int) -> int:
    count += sum(1 for _ in islice(_TOKEN.finditer(text, start, end), MAX_TOKENS + 1))
    if count > MAX_TOKENS:
        raise TooLargeError(
            f"the text holds more than {MAX_TOKENS:,} words, operators and constants"
        )
    return count
