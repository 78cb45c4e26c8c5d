"""The steady state: statements whose plan is FORWARD, sent on in the bytes that they came in.

This is a short cut through `requests.serve`, and decides nothing. It takes only whole messages, and
leaves the state that the main loop would have left. At anything else it stops, having changed
nothing for that message, and the main loop carries on from there.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Final

from pgguard.policy.decide.block import Phase
from pgguard.policy.decide.plan import FORWARD
from pgguard.session import reloading
from pgguard.session.client import admission, extended, masking, texts
from pgguard.session.context import Context
from pgguard.session.state.names import Prepared
from pgguard.session.state.queue import DESCRIPTION, Definition, Replying, Run
from pgguard.session.transaction import lifecycle
from pgguard.sql.facts import Naming, Script, Statement
from pgguard.wire import tags
from pgguard.wire.frames import HEADER_BYTES, end_of_frame, end_of_string
from pgguard.wire.inbox import STREAMED_HEAD_BYTES

if TYPE_CHECKING:
    from mypy_extensions import i64

_DESCRIBE_BYTES: Final = 7  # of the unnamed portal
_EXECUTE_BYTES: Final = 10


def forward(s: Context, data: bytes) -> i64:
    """How many of these bytes, from their start, have been dealt with."""
    if not (_is_steady(s) and _is_between_requests(s)) or len(data) <= HEADER_BYTES:
        return 0
    if data[0] == tags.QUERY:
        return _query(s, data)
    end = _batch(s, data, 0)
    if not end:
        return 0
    if end + HEADER_BYTES == len(data) and data[end] == tags.SYNC and _end_of(data, end):
        s.server.send_sync(data)
        s.request.set_sent(True)
        return len(data)
    s.server.send_part(data[:end], False)
    return end


def forward_buffered(s: Context) -> bool:
    """For the main loop, at a Parse or Bind of a long pipeline. Whether any message was taken."""
    if not _is_steady(s) or s.request.cancelled:
        return False
    start = s.inbox.position()
    end = _batch(s, s.inbox.joined(), start)
    if end > start:
        s.server.send_part(s.inbox.take_whole(end - start), False)
    return end > start


def _is_steady(s: Context) -> bool:
    if not s.rules.express or s.record.wants_texts or reloading.is_stale(s):
        return False
    if s.block.phase is not Phase.IDLE and s.block.phase is not Phase.OPEN:
        return False
    if s.block.key or s.block.session_key or s.transaction.pinned_session_in:
        return False
    return s.request.failure is None and not s.deadlines.stops_requests()


def _is_between_requests(s: Context) -> bool:
    is_waiting = s.client.awaited and not s.request.started
    return is_waiting and s.inbox.is_empty() and s.server.is_at_rest()


def _end_of(data: bytes, start: i64) -> i64:
    """Of a message that is whole, and too small to be streamed or to need room; else 0."""
    end = end_of_frame(data, start)
    return end if end - start <= STREAMED_HEAD_BYTES else 0


def _query(s: Context, data: bytes) -> i64:
    end = _end_of(data, 0)
    if end != len(data) or data[end - 1] != 0:
        return 0
    script = _read(s, data[HEADER_BYTES : end - 1])
    if script is None or not _is_forwarded(s, script.statements[0]):
        return 0
    s.request.start(s.clock.now)
    lifecycle.start_statement(s, script.statements[0])
    s.server.send_query(data, Run(script.statements, None, Replying.AS_THEY_ARE))
    s.request.set_sent(True)
    return end


def _batch(s: Context, data: bytes, at: i64) -> i64:
    """Past the messages that the server is now expected to answer. The caller sends them."""
    size: i64 = len(data)
    while at < size and not s.request.must_wait and not s.clock.turn_is_over():
        end = _parse(s, data, at) if data[at] == tags.PARSE else _run(s, data, at)
        if not end:
            break
        at = end
    return at


def _parse(s: Context, data: bytes, start: i64) -> i64:
    """Past a Parse of the unnamed statement, or 0."""
    end = _end_of(data, start)
    name_at = start + HEADER_BYTES
    if end <= name_at or data[name_at] != 0:
        return 0
    text_end = end_of_string(data, name_at + 1, end)
    if not text_end:
        return 0
    text = data[name_at + 1 : text_end]
    script = None if s.dialect.may_misread(text) else _read(s, text)
    if script is None or not _is_forwarded(s, script.statements[0]):
        return 0
    prepared = extended.prepare(s, script.statements[0], text)
    _start_request(s)
    s.server.expect(Definition(s.statements, b"", prepared))
    s.statements.propose(b"", prepared)
    return end


def _run(s: Context, data: bytes, start: i64) -> i64:
    """Past a Bind, any Describe and an Execute, all of the unnamed portal, or 0."""
    bound = _end_of(data, start)
    name_at = start + HEADER_BYTES + 1
    if data[start] != tags.BIND or bound <= name_at or data[name_at - 1] != 0:
        return 0
    described = bound
    if _is_of_unnamed(data, bound, tags.DESCRIBE, _DESCRIBE_BYTES, HEADER_BYTES + 1):
        if data[bound + HEADER_BYTES] == tags.PORTAL:
            described += _DESCRIBE_BYTES
    name_end = end_of_string(data, name_at, bound)
    if not name_end or not _is_of_unnamed(
        data, described, tags.EXECUTE, _EXECUTE_BYTES, HEADER_BYTES
    ):
        return 0
    source = s.statements.get(data[name_at:name_end])
    statement = None if source is None else source.statement
    if statement is None or not _is_forwarded(s, statement):
        return 0
    _start_request(s)
    portal = Prepared(statement, b"")
    s.server.expect(Definition(s.portals, b"", portal))
    s.portals.propose(b"", portal)
    if described > bound:
        s.server.expect(DESCRIPTION)
    s.server.expect(extended.start_portal(s, statement, portal))
    return described + _EXECUTE_BYTES


def _is_of_unnamed(data: bytes, start: i64, tag: i64, size: i64, name_offset: i64) -> bool:
    is_whole = end_of_frame(data, start) == start + size
    return is_whole and data[start] == tag and data[start + name_offset] == 0


def _read(s: Context, text: bytes) -> Script | None:
    """The facts of a text that holds just one statement, and needs no rewriting."""
    script = texts.read_sql(s, text)
    if script is None or script.problem is not None or len(script.statements) != 1:
        return None
    return None if masking.concerns(s, script.statements[0]) else script


def _is_forwarded(s: Context, statement: Statement) -> bool:
    if statement.naming is not Naming.NONE or len(statement.set_to):
        return False  # what it will do is not yet known
    if admission.needs_follow_up(s, statement):
        return False
    return admission.decide(s, statement, False) is FORWARD


def _start_request(s: Context) -> None:
    if not s.request.started:
        s.request.start(s.clock.now)
