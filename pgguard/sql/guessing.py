"""What a text that cannot be parsed seems meant to do.

A guess never runs. It decides how much the refusal takes with it, so each doubt is settled towards
a write, and towards a transaction left open.
"""

import re
from typing import Final

from pgguard.sql import lexer
from pgguard.sql.facts import Control, Kind, Problem, Script, Setting, Statement

# The guess runs on the event loop, so it splits only this much, and only searches a little more.
_SPLIT_BYTES: Final = 16 * 1024
_SPLIT_PIECES: Final = 256
_SEARCH_BYTES: Final = 1024 * 1024

_WORD: Final = re.compile(rb"\w+")
_SIMPLE_COMMENT: Final = re.compile(rb"--[^\r\n;]*|/\*[^*;]*\*/")
_ENDING: Final = re.compile(rb"[;\s]{1,64}")
_WRITE_WORDS: Final = frozenset((b"insert", b"update", b"delete", b"merge", b"into"))
_READS: Final = frozenset(b"select with table values show explain fetch move declare".split())
# Only these reach a log: any other word of a broken text may be a secret.
_KNOWN: Final = _READS | frozenset(
    b"""abort alter begin call commit copy create delete discard do drop end execute grant insert
    merge prepare release reset revoke rollback savepoint set start truncate update""".split()
)
_CLOSERS: Final = {
    b"commit": Control.COMMIT,
    b"end": Control.COMMIT,
    b"rollback": Control.ROLLBACK,
    b"abort": Control.ROLLBACK,
}
_CLOSER_TAIL: Final = re.compile(
    rb"\s*\w+(?:\s+(?:work|transaction))?(?:\s+and\s+(no\s+)?(chain))?\s*"
)

_UNSEEN_WRITE: Final = Statement(Kind.WRITE, "UNKNOWN", "...")
_UNSEEN_SETTING: Final = Statement(Kind.SESSION, "SET", "...", setting=Setting.LASTING)
_UNSEEN_BEGIN: Final = Statement(Kind.TRANSACTION, "BEGIN", "...", control=Control.BEGIN)
_ANYTHING: Final = (_UNSEEN_BEGIN, _UNSEEN_SETTING, _UNSEEN_WRITE)


def guess(text: bytes, problem: Problem) -> Script:
    """Guesses at a whole text, in a time that does not depend on its length."""
    head = text[:_SPLIT_BYTES]
    whole = len(head) == len(text)
    pieces, certain = _split(head.lower(), whole)
    statements = _guess_pieces(pieces[:_SPLIT_PIECES], certain and len(pieces) <= _SPLIT_PIECES)
    if not whole or len(pieces) > _SPLIT_PIECES:
        statements += _search(text)
    return Script(tuple(statements or [_UNSEEN_WRITE]), (), problem)


def guess_from_head(head: bytes, problem: Problem) -> Script:
    """Guesses at a text of which only the start was kept. The rest could be anything."""
    return Script(guess(head[:_SPLIT_BYTES], problem).statements + _ANYTHING, (), problem)


def _split(text: bytes, whole: bool) -> tuple[list[bytes], bool]:
    """The pieces between semicolons, and whether it is certain what was inside quotes."""
    parts: list[bytes] = []
    position = 0
    certain = whole
    for kind, start, end in lexer.tokens(text):
        parts += (text[position:start], b" ")
        position = end
        if kind == lexer.UNTERMINATED or (kind == lexer.STRING and b"\\" in text[start:end]):
            certain = False
    pieces = (b"".join(parts) + text[position:]).split(b";")
    if whole and not certain:
        # A stray quote turns the text inside out, so read it with no regard for quotes as well.
        pieces += _SIMPLE_COMMENT.sub(b" ", text).split(b";")
    return [piece for piece in pieces if piece.strip()], certain


def _guess_pieces(pieces: list[bytes], certain: bool) -> list[Statement]:
    statements: list[Statement] = []
    for piece in pieces if certain else dict.fromkeys(pieces):
        words = _WORD.findall(piece)
        certain = certain and b"atomic" not in words  # the END of a function's body is no COMMIT
        statements.append(_guess_piece(piece, words, certain))
    return statements


def _guess_piece(piece: bytes, words: list[bytes], certain: bool) -> Statement:
    first = words[0] if words else b""
    command = first.decode().upper() if first in _KNOWN else "UNKNOWN"
    redacted = f"{command} ..."
    writes = not _WRITE_WORDS.isdisjoint(words)
    if first in (b"begin", b"start"):
        kind = Kind.WRITE if writes else Kind.TRANSACTION
        return Statement(kind, command, redacted, control=Control.BEGIN)
    if first in _CLOSERS and (tail := _CLOSER_TAIL.fullmatch(piece)):
        control = _CLOSERS[first] if certain else Control.NONE
        chain = certain and bool(tail[2]) and not tail[1]
        return Statement(Kind.TRANSACTION, command, redacted, control=control, chain=chain)
    setting = Setting.NONE
    if first in (b"set", b"reset", b"discard"):
        local = words[1:2] in ([b"local"], [b"transaction"])
        setting = Setting.LOCAL if local else Setting.LASTING
        if not writes:
            return Statement(Kind.SESSION, command, redacted, setting=setting)
    elif b"set_config" in words:
        setting = Setting.LASTING
    elif first in (b"do", b"call"):
        setting = Setting.LOCAL
    if first in _READS and not writes:
        plain = setting is Setting.NONE
        return Statement(Kind.READ, command, redacted, plain=plain, setting=setting)
    return Statement(Kind.WRITE, command, redacted, setting=setting)


def _search(text: bytes) -> list[Statement]:
    """What a text that is too long to split might hold."""
    semicolon = text.find(b";")
    several = semicolon >= 0 and _ENDING.fullmatch(text, semicolon) is None
    if len(text) > _SEARCH_BYTES:
        return list(_ANYTHING) if several else [_UNSEEN_WRITE]
    lowered = text.lower()
    found: list[Statement] = []
    if several and (b"begin" in lowered or b"start" in lowered):
        found.append(_UNSEEN_BEGIN)
    if b"set_config" in lowered or (several and b"set" in lowered):
        found.append(_UNSEEN_SETTING)
    if several or any(word in lowered for word in _WRITE_WORDS):
        found.append(_UNSEEN_WRITE)
    return found
