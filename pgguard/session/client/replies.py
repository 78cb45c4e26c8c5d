"""The server's bytes: each reply is matched to the queue, then forwarded, hidden or replaced."""

from __future__ import annotations

from typing import TYPE_CHECKING, Final

from pgguard.policy.decide import wording
from pgguard.session.context import Context
from pgguard.session.state.internal import Hidden, InternalQuery
from pgguard.session.state.queue import Definition, Description, Ready, Replying, Run
from pgguard.session.transaction import abort, lifecycle
from pgguard.sql.facts import Kind
from pgguard.wire import backend, tags
from pgguard.wire.frames import HEADER_BYTES, ProtocolError, frame_size, row_count, skip_frames

if TYPE_CHECKING:
    from mypy_extensions import i64

MAX_HELD_BYTES: Final = 64 << 20  # for any message but a row


class Replies:
    """Rows stream through by their headers alone. Every other message is read whole."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._partial = bytearray()
        self._needed = 0  # the size that _partial must reach
        self._row_left = 0  # bytes still to come of a row that has begun
        self._row_shown = False

    def mid_row(self) -> bool:
        """Whether the client holds part of a row, so that nothing else can be sent to it."""
        return self._row_left > 0 and self._row_shown

    def feed(self, data: bytes) -> None:
        if self._needed:
            self._partial += data
            if len(self._partial) < self._needed:
                return
            data = bytes(self._partial)
            self._partial = bytearray()
            self._needed = 0
        s = self._context
        end: i64 = len(data)
        position: i64 = self._row_left
        start: i64 = 0 if self._row_shown else position  # of the bytes to forward as they are
        try:
            while position + HEADER_BYTES <= end:
                tag: i64 = data[position]
                size = frame_size(data, position)
                head = s.server.queue.head
                if (tag == tags.DATA_ROW or tag == tags.COPY_DATA) and isinstance(head, Run):
                    if s.request.failure is None and not s.rules.caps_results:
                        position = skip_frames(data, position + size, tag)
                        self._row_shown = True
                        continue
                    shown = self._row_shown = _on_counted_row(s, head, size)
                elif tag == tags.FUNCTION_RESULT and isinstance(head, Run):
                    shown = self._row_shown = _on_complete(s, head, b"")
                elif position + size > end:
                    if size > MAX_HELD_BYTES:
                        raise ProtocolError("the server sent an oversized message")
                    self._needed = size
                    break
                elif isinstance(head, Hidden) and _completes_a_message(tag):
                    shown = _on_hidden_reply(s, head)
                else:
                    if tag == tags.ERROR and start < position:
                        _show(s, data, start, position)
                        start = position
                    shown = _on_message(s, tag, data, position, size)
                if not shown:
                    if start < position:
                        _show(s, data, start, position)
                    start = position + size
                position += size
        finally:
            # What came before a fatal message still reaches the client, and ahead of it.
            stop = position if position < end else end
            if start < stop:
                _show(s, data, start, stop)
            self._row_left = position - stop
        if position < end:
            self._partial += data[position:]
            self._needed = self._needed or HEADER_BYTES


def _show(s: Context, data: bytes, start: i64, stop: i64) -> None:
    if start:
        s.outbox.send(data[start:stop])
    else:
        s.outbox.send_start(data, stop)


def _on_hidden_reply(s: Context, head: Hidden) -> bool:
    if s.server.copying:
        raise _out_of_step()
    head.count_reply()
    if not head.due:
        s.server.answered()
    return False


def _on_counted_row(s: Context, run: Run, size: int) -> bool:
    """Judged by its header, so that no part of a row past a cap is passed on."""
    if not _is_sound(s):
        return False
    rules = s.rules
    statement = run.current()
    rows = run.count_row() - (1 if statement is not None and statement.frames_rows else 0)
    returned = run.count_bytes(size)
    if rules.max_rows_returned >= 0 and rows == rules.max_rows_returned + 1:
        abort.interrupt(s, wording.too_many_rows_returned(rules.max_rows_returned))
    elif returned - size <= rules.max_bytes_returned < returned:
        abort.interrupt(s, wording.too_many_bytes_returned(rules.max_bytes_returned))
    return _is_sound(s)


def _is_sound(s: Context) -> bool:
    return s.request.failure is None


def _on_message(s: Context, tag: i64, data: bytes, start: i64, size: i64) -> bool:
    """Act on one whole message, and say whether the client is to get it as it is."""
    server = s.server
    head = server.queue.head
    if tag == tags.ERROR:
        abort.on_server_error(s, data[start : start + size])
        return False
    if tag == tags.NOTICE:
        if isinstance(head, Hidden):
            return isinstance(head, InternalQuery) and head.shows_notices
        return not (isinstance(head, Run) and head.replying is Replying.WITHOUT_NOTICES)
    if tag == tags.NOTIFICATION:
        return True
    if tag == tags.PARAMETER_STATUS:
        return _on_parameter(s, data[start : start + size])
    if server.copying:
        raise _out_of_step()  # only an error can end COPY before the client does
    if tag == tags.READY:
        is_due = isinstance(head, Ready) or (isinstance(head, Run) and head.portal is None)
        if size != 6 or not is_due:
            raise _out_of_step()
        server.ready(data[start + HEADER_BYTES])
        return False
    if isinstance(head, Run):
        return _on_run_message(s, head, tag, data, start, size)
    if isinstance(head, Definition):
        return _on_definition_message(s, head, tag)
    if isinstance(head, Description):
        if tag == tags.ROW_DESCRIPTION or tag == tags.NO_DATA:
            server.answered()
        elif tag != tags.PARAMETER_DESCRIPTION:
            raise _out_of_step()
        elif head.signature is not None:
            described = backend.ParameterDescription.parse(data[start : start + size])
            head.signature.learn(list(described.types))
        return s.request.failure is None and head.signature is None
    if isinstance(head, InternalQuery) and tag == tags.DATA_ROW:
        head.add_row(data[start : start + size])
        return False
    raise _out_of_step()


def _completes_a_message(tag: i64) -> bool:
    defines = tag == tags.PARSE_COMPLETE or tag == tags.BIND_COMPLETE
    return defines or tag == tags.CLOSE_COMPLETE or tag == tags.COMMAND_COMPLETE


def _on_parameter(s: Context, message: bytes) -> bool:
    status = backend.ParameterStatus.parse(message)
    s.dialect.note_parameter(status.name, status.value)
    if s.request.started:
        s.outbox.hold_parameter(status.name, status.value)
        return False
    s.outbox.note_reported(status.name, status.value)
    return True


def _on_run_message(s: Context, run: Run, tag: i64, data: bytes, start: i64, size: i64) -> bool:
    portal = run.portal
    if tag == tags.COMMAND_COMPLETE:
        message = data[start : start + size]
        shown = _on_complete(s, run, message)
        if shown and run.replying is Replying.TAG_AFTER_COMMIT:
            s.outbox.hold_tag(message)
            return False
    elif tag == tags.PORTAL_SUSPENDED and portal is not None:
        shown = _on_complete(s, run, b"")
    elif tag == tags.EMPTY_QUERY:
        shown = s.request.failure is None
    else:
        if tag == tags.COPY_IN:
            s.server.start_copy()
        elif tag != tags.ROW_DESCRIPTION and tag != tags.COPY_OUT and tag != tags.COPY_DONE:
            raise _out_of_step()
        return s.request.failure is None
    if portal is not None:
        portal.stop(tag != tags.PORTAL_SUSPENDED)
        s.server.answered()
    return shown


def _on_complete(s: Context, run: Run, tag: bytes) -> bool:
    if s.request.failure is not None:
        return False
    statement = run.current()
    run.advance()
    if s.record.measures:
        rows = row_count(tag) if statement is not None and statement.kind is Kind.READ else 0
        s.transaction.attempt.use().note_result(rows, s.clock.now - s.server.busy_since)
    s.server.statement_ended()
    if statement is None:
        if s.rules.enforcing:
            raise _out_of_step()
    elif not run.accounted:
        lifecycle.complete_statement(s, statement, tag)
    following = run.current()
    if following is not None:
        lifecycle.start_statement(s, following)
    return True


def _on_definition_message(s: Context, definition: Definition, tag: i64) -> bool:
    prepared = definition.prepared
    if prepared is None and tag == tags.CLOSE_COMPLETE:
        definition.names.forget(definition.name)
    elif prepared is not None and (tag == tags.PARSE_COMPLETE or tag == tags.BIND_COMPLETE):
        definition.names.confirm(definition.name, prepared)
    else:
        raise _out_of_step()
    s.server.answered()
    return s.request.failure is None


def _out_of_step() -> ProtocolError:
    return ProtocolError("the server sent a reply that was not due")
