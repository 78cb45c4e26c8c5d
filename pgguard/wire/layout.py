"""The construct building blocks of the protocol's messages."""

from typing import Any

from construct import (
    Const,
    ConstructError,
    GreedyBytes,
    Int32ub,
    NullTerminated,
    Prefixed,
    Struct,
    Terminated,
)

from pgguard.wire.frames import ProtocolError

# Bytes, not text: the encoding belongs to the session.
String = NullTerminated(GreedyBytes)


class Message:
    """One message type, declared field by field as in the protocol manual."""

    def __init__(self, name: str, tag: bytes, /, **fields: Any) -> None:
        self.name = name
        body = Struct(*(key / field for key, field in fields.items()), Terminated)
        self._layout = Struct(Const(tag), "body" / Prefixed(Int32ub, body, includelength=True))

    def build(self, **values: object) -> bytes:
        frame: bytes = self._layout.build({"body": values})
        return frame

    def parse(self, frame: bytes) -> Any:
        try:
            return self._layout.parse(frame).body
        except ConstructError:
            raise ProtocolError(f"a {self.name} message is malformed") from None
