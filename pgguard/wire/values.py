"""The list of values that a Bind and a DataRow hold.

A transaction with a key or a check has a dozen of these, for which construct would double its cost.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Final

from pgguard.wire.frames import HEADER_BYTES, ProtocolError, string_at

if TYPE_CHECKING:
    from mypy_extensions import i64

_NULL: Final = b"\xff\xff\xff\xff"
_NULL_LENGTH: Final = 0xFFFFFFFF


def pack(values: tuple[bytes | None, ...]) -> bytes:
    parts = [len(values).to_bytes(2)]
    for value in values:
        parts.append(_NULL if value is None else len(value).to_bytes(4) + value)
    return b"".join(parts)


def unpack(data: bytes, start: int) -> list[bytes | None]:
    """The values from `start` to the very end of the data."""
    values, end = _whole_values(data, start)
    if end != len(data) or len(values) < _number_at(data, start, 2):
        raise ProtocolError("a list of values is malformed")
    return values


def bound(bind: bytes) -> tuple[list[int], list[bytes | None]]:
    """A Bind's values, with the format of each. Of a Bind's head, those that are whole in it."""
    at = HEADER_BYTES + len(string_at(bind, HEADER_BYTES)) + 1
    at += len(string_at(bind, at)) + 1
    end = at + 2 + 2 * int.from_bytes(bind[at : at + 2])
    formats = [int.from_bytes(bind[each : each + 2]) for each in range(at + 2, end, 2)]
    values, _ = _whole_values(bind, end)
    if len(formats) <= 1:  # which then holds for all; the default is text
        formats = (formats or [0]) * len(values)
    return formats[: len(values)], values


def _whole_values(data: bytes, start: int) -> tuple[list[bytes | None], int]:
    """The values of the list at `start` that the data holds whole, and where the last one ends."""
    values: list[bytes | None] = []
    at: i64 = start + 2
    count = _number_at(data, start, 2)
    while len(values) < count:
        length = _number_at(data, at, 4)
        end = at + 4 if length == _NULL_LENGTH else at + 4 + length
        if end > len(data):
            break
        values.append(None if length == _NULL_LENGTH else data[at + 4 : end])
        at = end
    return values, at


def _number_at(data: bytes, at: i64, width: i64) -> i64:
    """As int.from_bytes of that slice, for which compiled code would call into Python."""
    number: i64 = 0
    end: i64 = min(at + width, len(data))
    while at < end:
        number = number << 8 | data[at]
        at += 1
    return number
