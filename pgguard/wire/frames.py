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


def take_joined(pieces: list[bytes]) -> bytes:
    """The pieces as one, which leaves the list empty."""
    count = len(pieces)
    if count == 0:
        return b""
    # A reply and its ReadyForQuery is the usual case, and + costs less than join().
    data = pieces[0] if count == 1 else pieces[0] + pieces[1] if count == 2 else b"".join(pieces)
    pieces.clear()
    return data


def frame_size(data: bytes, start: i64) -> i64:
    """The whole size of the message at `start`, tag included."""
    length: i64 = data[start + 1]
    length = length << 8 | data[start + 2]
    length = length << 8 | data[start + 3]
    length = length << 8 | data[start + 4]
    if length < 4 or length > MAX_MESSAGE_BYTES:
        raise ProtocolError("a message has an impossible length")
    return length + 1


def skip_frames(data: bytes, start: i64, tag: i64) -> i64:
    """Where a run of messages with this tag ends, which may be beyond the data."""
    last: i64 = len(data) - HEADER_BYTES
    while start <= last and data[start] == tag:
        start += frame_size(data, start)
    return start


def string_at(message: bytes, start: int) -> bytes:
    """The NUL-terminated string that begins at `start`."""
    # Names are short, and calling find() costs more than looking at a few bytes.
    end: i64 = start
    near: i64 = min(len(message), start + _NEAR_BYTES)
    while end < near and message[end] != 0:
        end += 1
    if end >= near:
        end = message.find(b"\0", start)
    if end < 0:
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
