"""A statement's text as an approver reads it, and as a resend is compared with it."""

import re
from typing import Final

from pgguard.sql import lexer

MAX_TIDIED_BYTES: Final = 16 * 1024  # the event loop waits
_COMMENTS: Final = (lexer.LINE_COMMENT, lexer.BLOCK_COMMENT)
_SPACE: Final = re.compile(rb"\s+")
_EDGES: Final = b" \t\r\n\f\v;"


def tidy(text: bytes) -> bytes:
    """Without comments, and with one space between words. A long text loses only leading ones."""
    text = _after_leading_comments(text).strip(_EDGES)
    if len(text) > MAX_TIDIED_BYTES:
        return text
    parts: list[bytes] = []
    between = b""
    position = 0
    for kind, start, end in lexer.tokens(text):
        between += text[position:start]
        position = end
        if kind in _COMMENTS:
            between += b" "
        else:
            parts += [_SPACE.sub(b" ", between), text[start:end]]
            between = b""
    parts.append(_SPACE.sub(b" ", between + text[position:]))
    return b"".join(parts).strip(_EDGES)


def _after_leading_comments(text: bytes) -> bytes:
    position = 0
    for kind, start, end in lexer.tokens(text[:MAX_TIDIED_BYTES]):
        if kind not in _COMMENTS or end == MAX_TIDIED_BYTES or text[position:start].strip():
            break
        position = end
    return text[position:]
