"""Sending to the server, and waiting for what it owes."""

from collections.abc import Generator
from functools import lru_cache
from hashlib import sha256
from typing import Final

from pgguard.session.expected import Expected, Own, Ready, Run
from pgguard.session.state import Aborted, Closing, State, Steps
from pgguard.wire import frontend, tags, values
from pgguard.wire.frames import ProtocolError, frame
from pgguard.wire.inbox import NO_MESSAGE

FLUSH: Final = frontend.Flush.build()
SYNC: Final = frontend.Sync.build()
COPY_FAIL: Final = frontend.CopyFail.build(reason=b"stopped by pgguard")
READY: Final = Ready()

# Named, so as to leave the client's unnamed statement and portal alone. They are also closed
# first, because a failure of their last use will have skipped the closing.
_OWN_NAME: Final = b"pgguard.own"
_CLOSE_BOTH: Final = b"".join(
    [frontend.Close.build(target=target, name=_OWN_NAME) for target in (b"P", b"S")]
)
_RUN_AND_CLOSE: Final = frontend.Execute.build(portal=_OWN_NAME, max_rows=0) + _CLOSE_BOTH
_BOTH_NAMES: Final = (_OWN_NAME + b"\0") * 2
_ALL_TEXT: Final = b"\0\0"  # an empty list of formats


def _expect(s: State, expected: Expected) -> None:
    if s.queue.head is None:
        s.busy_since = s.now
    s.queue.push(expected)


def send_extended(s: State, message: bytes, expected: Expected) -> None:
    s.to_server.append(message)
    s.unsynced = s.unflushed = True
    _expect(s, expected)


def send_query(s: State, message: bytes, run: Run) -> None:
    s.to_server.append(message)
    s.unsynced = s.unflushed = False
    _expect(s, run)


def send_sync(s: State) -> None:
    s.to_server.append(SYNC)
    s.unsynced = s.unflushed = s.skipping = False
    _expect(s, READY)


def flush(s: State) -> None:
    if s.unflushed:
        s.unflushed = False
        s.to_server.append(FLUSH)


@lru_cache(maxsize=256)
def _parse(sql: bytes) -> bytes:
    return _CLOSE_BOTH + frontend.Parse.build(name=_OWN_NAME, sql=sql, types=[])


def _bind(parameters: tuple[bytes | None, ...]) -> bytes:
    return frame(tags.BIND, _BOTH_NAMES + _ALL_TEXT + values.pack(parameters) + _ALL_TEXT)


_BIND_NOTHING: Final = _bind(())


def send_own(
    s: State, sql: bytes, parameters: tuple[bytes | None, ...] = (), shows_notices: bool = False
) -> Own:
    """Queue a statement of pgguard's. If it fails, the server skips whatever follows it."""
    own = Own(shows_notices)
    bind = _bind(parameters) if parameters else _BIND_NOTHING
    send_extended(s, _parse(sql) + bind + _RUN_AND_CLOSE, own)
    return own


def ask(
    s: State, sql: bytes, parameters: tuple[bytes | None, ...] = ()
) -> Generator[None, None, Own]:
    own = send_own(s, sql, parameters)
    yield from settle(s)
    return own


def is_drained(s: State) -> bool:
    """Whether the server owes nothing. Until then, COPY data is relayed if it asks for some."""
    flush(s)
    if s.copying or s.mid_message:
        _relay_copy(s)
    if s.queue.head is not None or s.mid_message or s.cancelling:
        return False
    s.request.must_wait = False
    return True


def drain(s: State) -> Steps:
    while not is_drained(s):
        yield


def settle(s: State) -> Steps:
    """`drain`, then stop if anything has failed."""
    yield from drain(s)
    if s.failure is not None:
        raise Aborted


def forward_rest(s: State, fingerprint: bytes) -> Generator[None, None, bytes]:
    """Stream the remainder of a large message, and add it to a fingerprint that is in use."""
    hashing = sha256(fingerprint) if fingerprint else None
    s.mid_message = True
    while True:
        piece = s.inbox.take_rest()
        s.to_server.append(piece)
        if hashing is not None:
            hashing.update(piece)
        if not s.inbox.remaining:
            s.mid_message = False
            return b"" if hashing is None else hashing.digest()
        if not s.inbox.buffered():
            require_client(s)
            yield


def has_had_its_turn(s: State) -> bool:
    """Count one piece of work. If true, yield, so that other sessions run."""
    s.turn_left -= 1
    s.wants_turn = s.turn_left <= 0
    return s.wants_turn


def require_client(s: State) -> None:
    if s.inbox.closed:
        raise Closing("client disconnected")


def _relay_copy(s: State) -> None:
    inbox = s.inbox
    while True:
        if inbox.remaining:
            if not inbox.buffered():
                break
            piece = inbox.take_rest()
            s.to_server.append(piece)
            if s.rules.duplicate_window:
                s.evidence().add_copy_data(piece)
            s.mid_message = inbox.remaining > 0
        elif not s.copying:
            return
        elif s.failure is not None:
            _end_copy(s, COPY_FAIL)
        elif not _relay_copy_message(s):
            break
    require_client(s)


def _relay_copy_message(s: State) -> bool:
    inbox = s.inbox
    tag = inbox.peek()
    if tag == NO_MESSAGE:
        return False
    if tag == tags.COPY_DATA:
        # Where the data is part of the work's digest, headers are kept apart from it.
        s.to_server.append(inbox.take() if s.rules.duplicate_window else inbox.take_copy_data())
        s.mid_message = inbox.remaining > 0
    elif tag == tags.COPY_DONE or tag == tags.COPY_FAIL:
        _end_copy(s, inbox.take())
    elif tag == tags.SYNC or tag == tags.FLUSH:
        # The server ignores these during COPY, unless it has just failed. Dropping them here
        # leaves no doubt about how many ReadyForQuery are due.
        inbox.take()
    elif tag == tags.TERMINATE:
        raise Closing("client disconnected")
    else:
        raise ProtocolError(f"a message of type {chr(tag)} arrived during COPY")
    return True


def _end_copy(s: State, message: bytes) -> None:
    s.to_server.append(message)
    s.copying = False
    if s.unsynced:
        s.to_server.append(FLUSH)
