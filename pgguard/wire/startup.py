"""The first packet of a connection, which has a length but no tag.

A StartupMessage is cut and joined in place, since construct would take a quarter of a login for it.
"""

import struct
from dataclasses import dataclass
from enum import Enum

from construct import Const, GreedyBytes, Int32ub

from pgguard.wire.frames import ProtocolError
from pgguard.wire.layout import Message

MAX_STARTUP_BYTES = 10_004  # as in Postgres
MAX_CANCEL_BYTES = 268
CANCEL_CODE = 80877102
TLS_HANDSHAKE = b"\x16"  # the first byte of a direct TLS connection

CancelRequest = Message("CancelRequest", b"", code=Const(CANCEL_CODE, Int32ub), key=GreedyBytes)


class Negotiation(Enum):
    TLS = Int32ub.build(8) + Int32ub.build(80877103)
    GSS = Int32ub.build(8) + Int32ub.build(80877104)


_NEGOTIATIONS = {negotiation.value: negotiation for negotiation in Negotiation}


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
        pairs = b"".join([b"%b\0%b\0" % pair for pair in self.parameters.items()])
        return struct.pack("!IHH", len(pairs) + 9, 3, self.minor) + pairs + b"\0"


def packet_size(prefix: bytes) -> int:
    """The size of the packet whose first four bytes these are."""
    size = int.from_bytes(prefix[:4])
    if not 8 <= size <= MAX_STARTUP_BYTES:
        raise ProtocolError(f"a startup packet must be 8 to {MAX_STARTUP_BYTES} bytes long")
    return size


def parse_packet(packet: bytes) -> Negotiation | Cancel | Startup:
    if negotiation := _NEGOTIATIONS.get(packet):
        return negotiation
    major, minor = divmod(code := int.from_bytes(packet[4:8]), 1 << 16)
    if code == CANCEL_CODE:
        if not 16 <= len(packet) <= MAX_CANCEL_BYTES:
            raise ProtocolError("a cancel request has an impossible length")
        return Cancel(CancelRequest.parse(packet).key)
    if major != 3:
        raise ProtocolError(f"protocol {major}.{minor} is not supported; use 3.0 or 3.2")
    strings = packet[8:].split(b"\0")
    names, values = strings[:-2:2], strings[1:-2:2]
    if strings[-2:] != [b"", b""] or len(names) != len(values) or not all(names):
        raise ProtocolError("a startup message is malformed")
    # The last of two values wins, as in Postgres, and only it is passed on.
    return Startup(minor, dict(zip(names, values, strict=True)))
