"""A cache key that is the same for texts that differ only in their constants.

The scan runs for every statement, so it is a byte loop for mypyc to compile. It knows only plain
numbers and plain strings, and gives up on anything subtler.
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Final

from pgguard.sql.facts import Script
from pgguard.sql.lexer import REDACTED_LENGTH

if TYPE_CHECKING:
    from mypy_extensions import i64

_OTHER: Final = 0
_LETTER: Final = 1
_DIGIT: Final = 2
_DOLLAR: Final = 3
_QUOTE: Final = 4
_DOUBLE_QUOTE: Final = 5
_COMMENT_START: Final = 6
_SUBTLE: Final = 7


def _class_of(byte: int) -> int:
    character = bytes([byte])
    if byte < 9 or byte > 127 or character == b"\\":
        return _SUBTLE
    if character.isalpha() or character == b"_":
        return _LETTER
    if character.isdigit():
        return _DIGIT
    if character in b"-/":
        return _COMMENT_START
    return {b"$": _DOLLAR, b"'": _QUOTE, b'"': _DOUBLE_QUOTE}.get(character, _OTHER)


_CLASSES: Final = bytes([_class_of(byte) for byte in range(256)])
# What stands for a constant: bytes that the scan accepts nowhere else. The grammar tells an
# integer from a number that is too big for one.
_STRING_MARK: Final = b"\x01"
_INTEGER_MARK: Final = b"\x02"
_NUMBER_MARK: Final = b"\x03"
_INT32_MAX: Final = 2_147_483_647
_LOWER_CASE: Final = 0x20
_SHORT_BYTES: Final = 256  # up to here, a loop costs less than two calls into Python

_MARKS_HIDDEN: Final = bytes.maketrans(_STRING_MARK + _INTEGER_MARK + _NUMBER_MARK, b"???")

_QUERY: Final = re.compile(
    rb"[\s(]*(?:select|insert|update|delete|merge|with|values)\b", re.I
).match
# FLOAT(0) is a syntax error, and so are some choices of UESCAPE.
_CHECKED_BY_THE_GRAMMAR: Final = re.compile(rb"float\s*\(|uescape", re.I).search


def shape_of(text: bytes, utf8: bool) -> bytes | None:
    """The text with a mark for each constant; None if it has a comment, or anything subtle."""
    head = b""  # up to and with the first mark: most texts have no other, and need no list
    parts: list[bytes] | None = None
    size: i64 = len(text)
    copied: i64 = 0
    at: i64 = 0
    while at < size:
        byte: i64 = text[at]
        at += 1
        if ord("a") <= byte <= ord("z") or ord(":") <= byte <= ord("Z") or byte == ord(" "):
            continue
        start: i64 = at - 1
        byte_class: i64 = _CLASSES[byte]
        if byte_class <= _LETTER:
            continue
        if byte_class <= _DOLLAR and start > 0 and _CLASSES[text[start - 1]] == _LETTER:
            while at < size and _LETTER <= _CLASSES[text[at]] <= _DOLLAR:
                at += 1
        elif byte_class == _DIGIT or byte_class == _QUOTE:  # noqa: SIM109
            if byte_class == _QUOTE:
                at = _string_end(text, at, utf8)
                mark = _STRING_MARK
            else:
                at = _number_end(text, start)
                mark = _INTEGER_MARK if _is_integer(text, start, at) else _NUMBER_MARK
            if at < 0:
                return None
            if not copied:
                head = text[:start] + mark
            else:
                parts = [head] if parts is None else parts
                parts.append(text[copied:start])
                parts.append(mark)
            copied = at
        else:
            at = _skip(text, at, byte_class)
            if at < 0:
                return None
    if copied == 0:
        return text
    if parts is None:
        return head + text[copied:]
    parts.append(text[copied:])
    return b"".join(parts)


def _digits_end(text: bytes, at: i64) -> i64:
    size: i64 = len(text)
    while at < size and _CLASSES[text[at]] == _DIGIT:
        at += 1
    return at


def _number_end(text: bytes, start: i64) -> i64:
    """Past digits with an optional fraction; -1 if a dot or letter could make it something else."""
    size: i64 = len(text)
    if start > 0 and text[start - 1] == ord("."):
        return -1
    at = _digits_end(text, start)
    if at + 1 < size and text[at] == ord(".") and _CLASSES[text[at + 1]] == _DIGIT:
        at = _digits_end(text, at + 1)
    if at < size and (text[at] == ord(".") or _LETTER <= _CLASSES[text[at]] <= _QUOTE):
        return -1
    return at


def _is_integer(text: bytes, at: i64, end: i64) -> bool:
    value: i64 = 0
    while at < end:
        digit: i64 = text[at]
        value = value * 10 + digit - ord("0")
        if digit == ord(".") or value > _INT32_MAX:
            return False
        at += 1
    return True


def _string_end(text: bytes, at: i64, utf8: bool) -> i64:
    """Past a string that reads the same in every dialect, but for being valid UTF-8; else -1."""
    size: i64 = len(text)
    start: i64 = at
    # With a prefix, as in B'1' or U&'a', a string has other rules.
    if at > 1 and (text[at - 2] == ord("&") or _CLASSES[text[at - 2]] == _LETTER):
        return -1
    wide = False
    while at < size:
        byte: i64 = text[at]
        at += 1
        if byte == ord("'"):
            if at == size or text[at] != ord("'"):
                return at if not wide or (utf8 and _is_utf8(text[start:at])) else -1
            at += 1
        elif byte > 127:
            wide = True
        elif byte == ord("\\") or byte == 0:
            return -1
    return -1


def _is_utf8(text: bytes) -> bool:
    try:
        text.decode("utf-8")
    except UnicodeDecodeError:
        return False
    return True


def _skip(text: bytes, at: i64, byte_class: i64) -> i64:
    """Past a parameter, quoted name or operator whose first byte is before `at`; else -1."""
    size: i64 = len(text)
    if byte_class == _DOLLAR:
        end = _digits_end(text, at)
        return end if end > at else -1
    if byte_class == _COMMENT_START:
        second: i64 = ord("-") if text[at - 1] == ord("-") else ord("*")
        return -1 if at < size and text[at] == second else at
    if byte_class == _DOUBLE_QUOTE:
        while at < size and _CLASSES[text[at]] != _SUBTLE:
            at += 1
            if text[at - 1] == ord('"'):
                return at
    return -1


def holds_for_shape(script: Script, shape: bytes) -> bool:
    """Whether every text of this shape has this same Script."""
    if script.problem is not None or len(script.statements) != 1:
        return False
    for function in script.statements[0].functions:
        if function.name in ("set_config", "setval"):
            return False
    if mentions(shape, b"float") or mentions(shape, b"uescape"):
        if _CHECKED_BY_THE_GRAMMAR(shape):
            return False
    return _QUERY(shape) is not None


def redact_shape(shape: bytes) -> str | None:
    """What `lexer.redact` gives for each text of this shape; None if that takes the lexer."""
    size: i64 = len(shape)
    if size > REDACTED_LENGTH:
        return None
    is_one_line = True
    last: i64 = 0  # the last byte that is not a space
    at: i64 = 0
    while at < size:
        byte: i64 = shape[at]
        at += 1
        if _is_space(byte):
            is_one_line = is_one_line and byte == ord(" ") and not (at < size and shape[at] == byte)
        elif byte == last and byte == _STRING_MARK[0]:
            return None  # one string, continued on another line
        else:
            last = byte
    line = shape if is_one_line else b" ".join(shape.split())
    return line.translate(_MARKS_HIDDEN).decode("ascii").strip("; ")


def _is_space(byte: i64) -> bool:
    return byte == ord(" ") or ord("\t") <= byte <= ord("\r")


def mentions(text: bytes, word: bytes) -> bool:
    """Whether the text holds the word, which is in lower case, in any case."""
    length: i64 = len(word)
    last: i64 = len(text) - length
    if last > _SHORT_BYTES:
        return word in text.lower()
    first: i64 = word[0]
    start: i64 = 0
    while start <= last:
        if text[start] | _LOWER_CASE == first:
            at: i64 = 1
            while at < length and text[start + at] | _LOWER_CASE == word[at] | _LOWER_CASE:
                at += 1
            if at == length:
                return True
        start += 1
    return False
