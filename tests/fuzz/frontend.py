"""A client's bytes: the frame scanner, and the decoders of its messages."""

from contextlib import suppress

from fuzz.inputs import Choices, pieces
from pgguard.wire import frontend, tags
from pgguard.wire.frames import ProtocolError
from pgguard.wire.inbox import NO_MESSAGE, Inbox
from pgguard.wire.layout import Message
from support import wire

DECODERS = [each for each in vars(frontend).values() if isinstance(each, Message)]
# Lengthens the last message, so that it can be one that is streamed.
PADDING = (b"", b"", b"", b"x" * 70_000)


def seeds():
    streams = [
        wire.Q("SELECT 1") + wire.Terminate,
        wire.X("SELECT $1, $2", 1, None) + wire.Describe("P") + wire.Flush + wire.Sync,
        wire.CopyData("1\n") * 3 + wire.CopyDone + wire.CopyFail() + wire.Close(),
        wire.FunctionCall(1, b"x"),
        wire.frame("p", b"SCRAM-SHA-256\0\0\0\0\1n"),
    ]
    large = [b"\3\xff\0" + tag + (60_000).to_bytes(4) for tag in (b"Q", b"B", b"d")]
    return [b"\0\2\1" + stream for stream in streams] + large


def test_one(data):
    choices = Choices(data)
    padding = choices.pick(PADDING)
    size = 1 + choices.below(256) + len(padding) // 20
    in_runs = choices.below(2)
    stream = choices.rest()
    decode(stream)
    stream += padding
    whole, error = scan([stream], False)
    assert stream.startswith(b"".join(whole))
    assert scan(pieces(stream, size), False) == (whole, error)
    if in_runs:
        assert stream.startswith(b"".join(scan(pieces(stream, size), True)[0]))
    for message in whole:
        decode(message)


def scan(chunks, in_runs):
    """The messages, and the error that ended them."""
    inbox = Inbox(40_000)
    messages = []
    fed = 0
    try:
        for chunk in chunks:
            inbox.feed(chunk)
            fed += len(chunk)
            while inbox.buffered():
                if inbox.remaining:
                    messages[-1] += inbox.take_rest()
                elif (tag := inbox.peek()) == NO_MESSAGE:
                    break
                elif in_runs and tag == tags.COPY_DATA:
                    messages.append(inbox.take_copy_data())
                else:
                    messages.append(inbox.take())
    except ProtocolError as error:
        return messages, str(error)
    assert sum(map(len, messages)) + inbox.buffered() == fed
    return messages, None


def decode(frame, decoders=DECODERS):
    """What a decoder accepts, it builds again byte for byte."""
    for decoder in decoders:
        with suppress(ProtocolError):
            fields = decoder.parse(frame)
            assert frame.startswith(decoder.build(**fields)), decoder.name
