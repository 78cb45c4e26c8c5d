"""A connection's first packet, as far as the packet that the server is sent."""

from contextlib import suppress

from pgguard.proxy.startup import NAME_BYTES, Rejected, parse_startup
from pgguard.sql.keys import key_problem
from pgguard.wire.errors import Error
from pgguard.wire.frames import ProtocolError
from pgguard.wire.startup import Cancel, Startup, packet_size, parse_packet
from support import wire


def seeds():
    packets = [
        wire.SSLRequest,
        wire.GSSENCRequest,
        wire.CancelRequest(b"12345678"),
        wire.Startup(user="agent", database="shop", application_name="é"),
        wire.Startup(wire.V3_2, user="agent", replication="database"),
        wire.Startup(user="agent", options=r"-c pgguard.key=a\ b -c work_mem=1MB"),
        wire.Startup(user="agent", options="--pgguard.key=a", **{"pgguard.key": "a"}),
    ]
    return [packet[4:] for packet in packets]


def test_one(data):
    with suppress(ProtocolError):
        assert 8 <= packet_size(data) <= 10_004
    # Few mutations would keep a length right, so it is added here.
    raw = (len(data) + 4).to_bytes(4) + data
    try:
        packet_size(raw)
        packet = parse_packet(raw)
    except ProtocolError:
        return
    if isinstance(packet, Cancel):
        assert packet.build() == raw
    elif isinstance(packet, Startup):
        assert parse_packet(packet.build()) == packet
        check_request(packet)


def check_request(packet):
    try:
        request = parse_startup(packet)
    except Rejected as rejection:
        request, refusal = None, rejection.error.build()
    if request is None:
        assert Error.parse(refusal).fatal
        return
    assert 0 < len(request.user) <= NAME_BYTES
    assert 0 < len(request.database) <= NAME_BYTES
    assert not (request.key and key_problem(request.key))
    # The server must see the login that chose the profile, and no key.
    forwarded = parse_startup(parse_packet(request.packet.build()))
    assert (forwarded.user, forwarded.database) == (request.user, request.database)
    assert not forwarded.key
