"""The list of values that a Bind and a DataRow hold.

A transaction with a key or a check has a dozen of these, for which construct would double its cost.
"""

from typing import Final

from pgguard.wire.frames import ProtocolError

_NULL: Final = b"\xff\xff\xff\xff"


def pack(values: tuple[bytes | None, ...]) -> bytes:
    parts = [len(values).to_bytes(2)]
    for value in values:
        parts.append(_NULL if value is None else len(value).to_bytes(4) + value)
    return b"".join(parts)


def unpack(data: bytes, start: int) -> list[bytes | None]:
    """The values from `start` to the very end of the data."""
    values: list[bytes | None] = []
    at = start + 2
    count = int.from_bytes(data[start:at])
    while len(values) < count and at < len(data):
        length = data[at : at + 4]
        at += 4
        if length == _NULL:
            values.append(None)
        else:
            end = at + int.from_bytes(length)
            values.append(data[at:end])
            at = end
    if len(values) < count or at != len(data):
        raise ProtocolError("a list of values is malformed")
    return values
