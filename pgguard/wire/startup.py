"""The first packet of a connection, which has a length but no tag."""

from dataclasses import dataclass
from enum import Enum

from construct import Const, GreedyBytes, GreedyRange, Int16ub, Int32ub, NoneOf, Struct

from pgguard.wire.frames import ProtocolError
from pgguard.wire.layout import Message, String

MAX_STARTUP_BYTES = 10_004  # as in Postgres
MAX_CANCEL_BYTES = 268
CANCEL_CODE = 80877102
TLS_HANDSHAKE = b"\x16"  # the first byte of a direct TLS connection

Parameter = Struct("name" / NoneOf(String, [b""]), "value" / String)
StartupMessage = Message(
    "startup",
    b"",
    major=Int16ub,
    minor=Int16ub,
    parameters=GreedyRange(Parameter),
    end=Const(b"\0"),
)
CancelRequest = Message("CancelRequest", b"", code=Const(CANCEL_CODE, Int32ub), key=GreedyBytes)


class Negotiation(Enum):
    TLS = Int32ub.build(8) + Int32ub.build(80877103)
    GSS = Int32ub.build(8) + Int32ub.build(80877104)


@dataclass(frozen=True)
class Cancel:
    key: bytes  # the process id and the secret

    def build(self) -> bytes:
        return CancelRequest.build(key=self.key)


@dataclass(frozen=True)
class Startup:
    minor: int
    parameters: dict[bytes, bytes]

    def build(self) -> bytes:
        parameters = [{"name": name, "value": value} for name, value in self.parameters.items()]
        return StartupMessage.build(major=3, minor=self.minor, parameters=parameters)


def packet_size(prefix: bytes) -> int:
    """The size of the packet whose first four bytes these are."""
    size = int.from_bytes(prefix[:4])
    if not 8 <= size <= MAX_STARTUP_BYTES:
        raise ProtocolError(f"a startup packet must be 8 to {MAX_STARTUP_BYTES} bytes long")
    return size


def parse_packet(packet: bytes) -> Negotiation | Cancel | Startup:
    for negotiation in Negotiation:
        if packet == negotiation.value:
            return negotiation
    major, minor = divmod(code := int.from_bytes(packet[4:8]), 1 << 16)
    if code == CANCEL_CODE:
        if not 16 <= len(packet) <= MAX_CANCEL_BYTES:
            raise ProtocolError("a cancel request has an impossible length")
        return Cancel(CancelRequest.parse(packet).key)
    if major != 3:
        raise ProtocolError(f"protocol {major}.{minor} is not supported; use 3.0 or 3.2")
    # The last of two values wins, as in Postgres, and only it is passed on.
    return Startup(
        minor, {each.name: each.value for each in StartupMessage.parse(packet).parameters}
    )
