"""Waiting for what the server owes, and streaming the client's bytes to it meanwhile."""

from collections.abc import Generator
from hashlib import sha256
from typing import Final

from pgguard.session.context import Context
from pgguard.session.state.flow import Aborted, Closing, Steps
from pgguard.session.state.sources import Source
from pgguard.wire import frontend, tags
from pgguard.wire.frames import HEADER_BYTES, ProtocolError
from pgguard.wire.inbox import NO_MESSAGE

MAX_MESSAGES_IN_FLIGHT: Final = 4096
_COPY_FAIL: Final = frontend.CopyFail.build(reason=b"stopped by pgguard")


def is_drained(s: Context) -> bool:
    """Whether the server owes nothing. Until then, COPY data is relayed if it asks for some."""
    server = s.server
    server.flush()
    if server.copying or server.mid_message:
        _relay_copy(s)
    if not server.is_at_rest():
        return False
    s.request.set_must_wait(False)
    return True


def drain(s: Context) -> Steps:
    while not is_drained(s):
        yield


def settle(s: Context) -> Steps:
    """`drain`, then stop if anything has failed."""
    while not is_drained(s):
        yield
    if s.request.failure is not None:
        raise Aborted


def is_congested(s: Context) -> bool:
    if s.server.queue.depth() < MAX_MESSAGES_IN_FLIGHT:
        return False
    s.server.flush()
    return True


def forward_rest(
    s: Context, fingerprint: bytes, source: Source | None
) -> Generator[None, None, bytes]:
    """Stream the remainder of a large message, and add it to a fingerprint that is in use."""
    hashing = sha256(fingerprint) if fingerprint else None
    inbox = s.inbox
    while True:
        piece = inbox.take_rest()
        s.server.send_part(piece, inbox.remaining > 0)
        if hashing is not None:
            hashing.update(piece)
        if source is not None:
            source.add_piece(piece)
        if not inbox.remaining:
            return b"" if hashing is None else hashing.digest()
        if not inbox.buffered():
            s.client.require_more()
            yield


def _relay_copy(s: Context) -> None:
    inbox = s.inbox
    server = s.server
    while True:
        if inbox.remaining:
            if not inbox.buffered():
                break
            piece = inbox.take_rest()
            server.send_part(piece, inbox.remaining > 0)
            if s.rules.compares_work:
                s.transaction.show_data(piece)
            if s.masks is not None and s.masks.copy is not None:
                s.masks.copy.see(piece)
        elif not server.copying:
            return
        elif s.request.failure is not None:
            server.end_copy(_COPY_FAIL)
        elif not _relay_copy_message(s):
            break
    s.client.require_more()


def _relay_copy_message(s: Context) -> bool:
    inbox = s.inbox
    tag = inbox.peek()
    if tag == NO_MESSAGE:
        return False
    watch = None if s.masks is None else s.masks.copy
    if tag == tags.COPY_DATA:
        # Where the data is part of the work's digest, headers are kept apart from it.
        data = inbox.take() if s.rules.compares_work or watch else inbox.take_copy_data()
        if watch is not None:
            watch.see(data[HEADER_BYTES:])
        s.server.send_part(data, inbox.remaining > 0)
    elif tag == tags.COPY_DONE or tag == tags.COPY_FAIL:
        ending = inbox.take()
        s.server.end_copy(_COPY_FAIL if watch is not None and watch.has_seen_a_mask else ending)
    elif tag == tags.SYNC or tag == tags.FLUSH:
        # The server ignores these during COPY, unless it has just failed. Dropping them here
        # leaves no doubt about how many ReadyForQuery are due.
        inbox.take()
    elif tag == tags.TERMINATE:
        raise Closing("client disconnected")
    else:
        raise ProtocolError(f"a message of type {chr(tag)} arrived during COPY")
    return True
