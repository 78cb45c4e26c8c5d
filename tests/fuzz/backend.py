"""A server's bytes: the decoders of its messages, and the scanner that matches them to requests."""

from contextlib import suppress

from fuzz.driver import new_session
from fuzz.frontend import decode
from fuzz.inputs import Choices, pieces
from fuzz.server import Server, error_response
from pgguard.wire import backend, values
from pgguard.wire.errors import Error
from pgguard.wire.frames import ProtocolError
from pgguard.wire.layout import Message
from support import wire

DECODERS = [each for each in vars(backend).values() if isinstance(each, Message)]
PROFILES = ("default", "observe", "limited")
REQUESTS = [
    b"",
    wire.Q("SELECT 1"),
    wire.Q("BEGIN; UPDATE t SET id = 1; COMMIT"),
    wire.Q("COPY t TO STDOUT"),
    wire.Q("SELECT f()"),
    wire.Parse("SELECT 1") + wire.Bind() + wire.Describe("P") + wire.Execute() + wire.Sync,
    wire.Q("BEGIN") + wire.FunctionCall(1),
]


def start(choices):
    session = new_session(choices.pick(PROFILES))
    session.from_client(choices.pick(REQUESTS), 1.0)
    return session


def seeds():
    strays = [
        wire.frame("R", b"\0\0\0\x0aSCRAM-SHA-256\0\0"),
        wire.frame("S", b"client_encoding\0LATIN1\0") + error_response("42601"),
        wire.frame("N", b"SNOTICE\0Mhello\0\0") + wire.frame("K", b"12345678"),
    ]
    yield from (b"\0\1\3" + stray for stray in strays)
    for number in range(len(REQUESTS)):
        head = bytes([0, number, 3])
        server = Server()
        server.receive(start(Choices(head)).take_for_server())
        server.work()
        yield head + server.output


def test_one(data):
    choices = Choices(data[2:])
    size = 1 + choices.below(256)
    stream = choices.rest()
    decode(stream, DECODERS)
    with suppress(ProtocolError):
        assert values.pack(tuple(values.unpack(stream, 5))) == stream[5:]
    with suppress(ProtocolError):
        error = Error.parse(stream)
        error.shift(3)
        assert Error.parse(error.build()).fields == error.fields
    session = start(Choices(data))
    for chunk in pieces(stream, size):
        session.from_server(chunk, 2.0)
    session.server_lost(3.0)
    if session.fault is not None:
        raise session.fault
    assert session.closed
