"""The framing that every message shares: a tag byte, then a length that counts itself.

These helpers deal with headers and leading names in place. They run for every message, where
construct would cost more than the rest of the proxy together.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Final

if TYPE_CHECKING:
    from mypy_extensions import i64

HEADER_BYTES: Final = 5
MAX_MESSAGE_BYTES: Final = 1 << 30  # as in Postgres
_NEAR_BYTES: Final = 16
_ZERO: Final = 0x30
_NINE: Final = 0x39
_LARGEST_UNIT: Final = 10**18


class ProtocolError(Exception):
    """The peer broke the protocol. The text names the cause and never quotes the peer."""


def frame(tag: int, body: bytes) -> bytes:
    return (tag << 32 | len(body) + 4).to_bytes(HEADER_BYTES) + body


def _length(data: bytes, start: i64) -> i64:
    length: i64 = data[start + 1]
    length = length << 8 | data[start + 2]
    length = length << 8 | data[start + 3]
    return length << 8 | data[start + 4]


def frame_size(data: bytes, start: i64) -> i64:
    """The whole size of the message at `start`, tag included."""
    length = _length(data, start)
    if length < 4 or length > MAX_MESSAGE_BYTES:
        raise ProtocolError("a message has an impossible length")
    return length + 1


def end_of_frame(data: bytes, start: i64) -> i64:
    """Where the message at `start` ends; 0 unless all of it is there."""
    size: i64 = len(data)
    if start + HEADER_BYTES > size:
        return 0
    end = start + 1 + _length(data, start)
    return end if start + HEADER_BYTES <= end <= size else 0


def skip_frames(data: bytes, start: i64, tag: i64) -> i64:
    """Where a run of messages with this tag ends, which may be beyond the data."""
    last: i64 = len(data) - HEADER_BYTES
    while start <= last and data[start] == tag:
        start += frame_size(data, start)
    return start


def end_of_string(data: bytes, start: i64, limit: i64) -> i64:
    """Where the first NUL is, from `start` up to `limit`; 0 if there is none."""
    # Names are short, and calling find() costs more than looking at a few bytes.
    end = start
    while end < limit and end < start + _NEAR_BYTES:
        if data[end] == 0:
            return end
        end += 1
    end = data.find(b"\0", start, limit)
    return 0 if end < 0 else end


def string_at(message: bytes, start: int) -> bytes:
    """The NUL-terminated string that begins at `start`, which is past the header."""
    end = end_of_string(message, start, len(message))
    if not end:
        raise ProtocolError("a string in a message is not terminated")
    return message[start:end]


def row_count(command_complete: bytes) -> int:
    """The number that ends the message's tag, or -1 if none does."""
    count = 0
    unit = 1
    at = len(command_complete) - 2
    while at >= HEADER_BYTES and unit <= _LARGEST_UNIT and _ZERO <= command_complete[at] <= _NINE:
        count += unit * (command_complete[at] - _ZERO)
        unit *= 10
        at -= 1
    return count if unit > 1 and command_complete[at] == ord(" ") else -1
