"""The framing that every message shares: a tag byte, then a length that counts itself.

These helpers read headers and leading names in place. They run for every message, where decoding
with construct would cost more than the rest of the proxy together.
"""

from typing import Final

HEADER_BYTES: Final = 5
MAX_MESSAGE_BYTES: Final = 1 << 30  # as in Postgres


class ProtocolError(Exception):
    """The peer broke the protocol. The text names the cause and never quotes the peer."""


def frame_size(data: bytes, start: int) -> int:
    """The whole size of the message at `start`, tag included."""
    length = data[start + 1] << 24 | data[start + 2] << 16 | data[start + 3] << 8 | data[start + 4]
    if length < 4 or length > MAX_MESSAGE_BYTES:
        raise ProtocolError("a message has an impossible length")
    return length + 1


def string_at(message: bytes, start: int) -> bytes:
    """The NUL-terminated string that begins at `start`."""
    end = message.find(b"\0", start)
    if end < 0:
        raise ProtocolError("a string in a message is not terminated")
    return message[start:end]
