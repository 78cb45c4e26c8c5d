"""Finds the constants, comments and quoted names in UTF-8 text, by the rules of Postgres's scan.l.

pglast's scanner gives up on broken text, cannot stop early, and takes quadratic time on text that
is not ASCII. Tests hold this one to the same answers.
"""

import re
from collections.abc import Iterator
from hashlib import sha256
from typing import Final

REDACTED_LENGTH: Final = 1_000
_FINGERPRINT_SCAN_BYTES: Final = 16 * 1024  # later comments count as text: the event loop waits

# A token's kind is the number of its group in _OPENER.
STRING: Final = 1
ESCAPE_STRING: Final = 2
DOLLAR_STRING: Final = 3
NUMBER: Final = 4
QUOTED_NAME: Final = 5
LINE_COMMENT: Final = 6
BLOCK_COMMENT: Final = 7
UNTERMINATED: Final = 8

_OPENER: Final = re.compile(
    rb"""(?=['"$./0-9eE-]) (?:
        (')
      | (?: (?<![\w$\x80-\xff]) | (?=\.) ) (?:
            ([eE]')
          | (\$ (?:[A-Za-z_\x80-\xff][\w\x80-\xff]*)? \$)
          | (0[xX]\w+ | \.?\d\w* (?:\.\w*)? (?:(?<=[eE])[+-]\d\w*)?)
        )
      | (")
      | (--[^\r\n]*)
      | (/\*)
    )""",
    re.VERBOSE,
)
_QUOTE: Final = re.compile(rb"''?")
_QUOTE_OR_ESCAPE: Final = re.compile(rb"''?|\\.", re.DOTALL)
# A string goes on, in the same mode, at a quote on a later line.
_CONTINUATION: Final = re.compile(rb"[ \t\f\v]*(?:--[^\r\n]*)?[\r\n]\s*(?:--[^\r\n]*[\r\n]\s*)*'")
_COMMENT_EDGE: Final = re.compile(rb"/\*|\*/")


def tokens(text: bytes, start: int = 0) -> Iterator[tuple[int, int, int]]:
    """The kind, start and end of each constant, comment and quoted name."""
    end = start
    while opener := _OPENER.search(text, end):
        kind: int = opener.lastindex or 0
        end = _token_end(text, kind, opener)
        if end < 0:
            yield UNTERMINATED, opener.start(), len(text)
            return
        yield kind, opener.start(), end


def _token_end(text: bytes, kind: int, opener: re.Match[bytes]) -> int:
    """Where the token ends, or -1 if it never does."""
    position = opener.end()
    if kind == STRING:
        return _string_end(text, position, _QUOTE)
    if kind == ESCAPE_STRING:
        return _string_end(text, position, _QUOTE_OR_ESCAPE)
    if kind == BLOCK_COMMENT:
        return _comment_end(text, position)
    if kind in (DOLLAR_STRING, QUOTED_NAME):
        closer = text.find(opener[0], position)
        return -1 if closer < 0 else closer + len(opener[0])
    return position


def _string_end(text: bytes, position: int, stops: re.Pattern[bytes]) -> int:
    while stop := stops.search(text, position):
        position = stop.end()
        if stop[0] == b"'":
            continuation = _CONTINUATION.match(text, position)
            if continuation is None:
                return position
            position = continuation.end()
    return -1


def _comment_end(text: bytes, position: int) -> int:
    depth = 1
    for edge in _COMMENT_EDGE.finditer(text, position):
        depth += 1 if edge[0] == b"/*" else -1
        if depth == 0:
            return edge.end()
    return -1


def comments(text: bytes) -> Iterator[bytes]:
    """The text of each comment, without its delimiters."""
    for kind, start, end in tokens(text):
        if kind == LINE_COMMENT:
            yield text[start + 2 : end]
        elif kind == BLOCK_COMMENT:
            yield text[start + 2 : end - 2]


def fingerprint(text: bytes) -> bytes:
    """Identifies a statement, whatever its comments. Ledgers store it, so it must never change."""
    parts: list[bytes] = []
    position = 0
    head = text[:_FINGERPRINT_SCAN_BYTES]
    if b"/*" in head or b"--" in head:
        for kind, start, end in tokens(head):
            if kind in (LINE_COMMENT, BLOCK_COMMENT):
                parts.append(text[position:start].strip())
                position = end
    parts.append(text[position:].strip())
    return sha256(b" ".join([part for part in parts if part]).strip(b" \t\r\n;")).digest()


def redact(text: bytes) -> str:
    """The start of a statement on one line, with `?` for each constant and no comments."""
    parts: list[bytes] = []
    room = 8 * REDACTED_LENGTH  # wide characters and indentation take more than they show
    position = 0
    for kind, start, end in tokens(text):
        if kind == QUOTED_NAME:
            continue
        parts.append(text[position:start])
        parts.append(b" " if kind in (LINE_COMMENT, BLOCK_COMMENT) else b"?")
        room -= start - position + 1
        position = end
        if room <= 0:
            break
    else:
        parts.append(text[position:])
    line = b" ".join(b"".join(parts)[: 8 * REDACTED_LENGTH].split()).strip(b"; ")
    return line.decode("utf-8", "ignore")[:REDACTED_LENGTH]
