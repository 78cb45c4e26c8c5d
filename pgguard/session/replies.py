"""The server's bytes: each reply is matched to the queue, then forwarded, hidden or replaced."""

from dataclasses import replace
from typing import Final

from pgguard.policy.decide import wording
from pgguard.session import failures, progress
from pgguard.session.expected import Definition, Description, Own, Ready, Run
from pgguard.session.state import State, upstream_lost
from pgguard.sql.encodings import canonical, codec
from pgguard.wire import backend, tags, values
from pgguard.wire.frames import HEADER_BYTES, ProtocolError, frame_size, skip_frames

MAX_HELD_BYTES: Final = 64 << 20  # for any message but a row, and for pgguard's own results


class Replies:
    """Rows stream through by their headers alone. Every other message is read whole."""

    def __init__(self, state: State) -> None:
        self._state = state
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
        s = self._state
        end = len(data)
        position = self._row_left
        start = 0 if self._row_shown else position  # of the bytes to forward as they are
        try:
            while position + HEADER_BYTES <= end:
                tag = data[position]
                size = frame_size(data, position)
                head = s.queue.head
                if (tag == tags.DATA_ROW or tag == tags.COPY_DATA) and isinstance(head, Run):
                    if s.failure is None and s.rules.max_rows_returned < 0:
                        position = skip_frames(data, position + size, tag)
                        self._row_shown = True
                        continue
                    shown = self._row_shown = _on_counted_row(s, head)
                elif tag == tags.FUNCTION_RESULT and isinstance(head, Run):
                    shown = self._row_shown = _on_complete(s, head, b"")
                elif position + size > end:
                    if size > MAX_HELD_BYTES:
                        raise ProtocolError("the server sent an oversized message")
                    self._needed = size
                    break
                else:
                    if tag == tags.ERROR and start < position:
                        s.to_client.append(data[start:position])
                        start = position
                    shown = _on_message(s, tag, data, position, size)
                if not shown:
                    if start < position:
                        s.to_client.append(data[start:position])
                    start = position + size
                position += size
        finally:
            # What came before a fatal message still reaches the client, and ahead of it.
            stop = min(position, end)
            if start < stop:
                s.to_client.append(data if start == 0 and stop == end else data[start:stop])
            self._row_left = position - stop
        if position < end:
            self._partial += data[position:]
            self._needed = self._needed or HEADER_BYTES


def _on_counted_row(s: State, run: Run) -> bool:
    if s.failure is not None:
        return False
    run.rows += 1
    if run.portal is not None:
        run.portal.rows = run.rows
    if run.rows == s.rules.max_rows_returned + 1:
        refusal = wording.too_many_rows_returned(s.rules.max_rows_returned)
        if s.rules.enforcing:
            failures.interrupt(s, refusal)
            return False
        progress.count_refusal(s, refusal.rule, run.current())
    return True


def _on_message(s: State, tag: int, data: bytes, start: int, size: int) -> bool:
    """Act on one whole message, and say whether the client is to get it as it is."""
    head = s.queue.head
    if tag == tags.ERROR:
        failures.on_server_error(s, data[start : start + size])
        return False
    if tag == tags.NOTICE:
        if isinstance(head, Own):
            return head.shows_notices
        return not (isinstance(head, Run) and head.hides_notices)
    if tag == tags.NOTIFICATION:
        return True
    if tag == tags.PARAMETER_STATUS:
        status = backend.ParameterStatus.parse(data[start : start + size])
        note_parameter(s, status.name, status.value)
        if s.request.started:
            s.new_parameters[status.name] = status.value
            return False
        s.parameters[status.name] = status.value
        return True
    if s.copying:
        raise _out_of_step()  # only an error can end COPY before the client does
    if tag == tags.READY:
        if size != 6 or not (
            isinstance(head, Ready) or (isinstance(head, Run) and not head.portal)
        ):
            raise _out_of_step()
        s.server_status = data[start + HEADER_BYTES]
        s.queue.pop()
        return False
    if isinstance(head, Run):
        return _on_run_message(s, head, tag, data, start, size)
    if isinstance(head, Definition):
        return _on_definition_message(s, head, tag)
    if isinstance(head, Description):
        if tag == tags.ROW_DESCRIPTION or tag == tags.NO_DATA:
            s.queue.pop()
        elif tag != tags.PARAMETER_DESCRIPTION:
            raise _out_of_step()
        return True
    if isinstance(head, Own):
        _on_own_message(s, head, tag, data[start : start + size])
        return False
    raise _out_of_step()


def _on_run_message(s: State, run: Run, tag: int, data: bytes, start: int, size: int) -> bool:
    portal = run.portal
    if tag == tags.COMMAND_COMPLETE:
        message = data[start : start + size]
        shown = _on_complete(s, run, message)
        if shown and run.holds_tag:
            s.request.held_tag = message
            return False
    elif tag == tags.PORTAL_SUSPENDED and portal is not None:
        shown = _on_complete(s, run, b"")
    elif tag == tags.EMPTY_QUERY:
        shown = s.failure is None
    else:
        if tag == tags.COPY_IN:
            s.copying = True
        elif tag != tags.ROW_DESCRIPTION and tag != tags.COPY_OUT and tag != tags.COPY_DONE:
            raise _out_of_step()
        return s.failure is None
    if portal is not None:
        portal.finished = tag != tags.PORTAL_SUSPENDED
        s.queue.pop()
    return shown


def _on_complete(s: State, run: Run, tag: bytes) -> bool:
    if s.failure is not None:
        return False
    statement = run.current()
    run.index += 1
    run.rows = 0
    s.busy_since = s.now
    if statement is None:
        if s.rules.enforcing:
            raise _out_of_step()
    elif not run.resumes:
        progress.complete_statement(s, statement, tag)
    following = run.current()
    if following is not None:
        progress.start_statement(s, following)
    return True


def _on_definition_message(s: State, definition: Definition, tag: int) -> bool:
    if definition.prepared is None and tag == tags.CLOSE_COMPLETE:
        definition.names.remove(definition.name)
    elif definition.prepared is not None and (
        tag == tags.PARSE_COMPLETE or tag == tags.BIND_COMPLETE
    ):
        definition.names.confirm(definition.name, definition.prepared)
    else:
        raise _out_of_step()
    s.queue.pop()
    return True


def _on_own_message(s: State, own: Own, tag: int, message: bytes) -> None:
    if tag == tags.DATA_ROW:
        own.size += len(message)
        if own.size > MAX_HELD_BYTES:
            raise upstream_lost("a statement of pgguard's own returned too much")
        own.rows.append(values.unpack(message, HEADER_BYTES))
    elif tag == tags.CLOSE_COMPLETE:
        own.closes_due -= 1
        if not own.closes_due:
            s.queue.pop()
    elif tag != tags.PARSE_COMPLETE and tag != tags.BIND_COMPLETE and tag != tags.COMMAND_COMPLETE:
        raise _out_of_step()


def note_parameter(s: State, name: bytes, value: bytes) -> None:
    if name == b"client_encoding":
        s.dialect = replace(s.dialect, encoding=canonical(value.decode("ascii", "replace")))
        s.codec = codec(s.dialect.encoding)
    elif name == b"standard_conforming_strings":
        s.dialect = replace(s.dialect, standard_strings=value.lower() in (b"on", b"true", b"1"))


def report_parameters(s: State) -> None:
    """Like Postgres, report only what the whole request has changed, and only at its end."""
    for name, value in s.new_parameters.items():
        if s.parameters.get(name) != value:
            s.parameters[name] = value
            s.to_client.append(backend.ParameterStatus.build(name=name, value=value))
    s.new_parameters.clear()


def _out_of_step() -> ProtocolError:
    return ProtocolError("the server sent a reply that was not due")
