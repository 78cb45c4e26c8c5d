"""Statements of pgguard's own: their messages, and what the server answered."""

from collections.abc import Generator
from functools import lru_cache
from typing import Final

from mypy_extensions import mypyc_attr

from pgguard.session.state.queue import Expected
from pgguard.wire import frontend, tags, values
from pgguard.wire.errors import Error
from pgguard.wire.frames import HEADER_BYTES, ProtocolError, frame

MAX_RESULT_BYTES: Final = 64 << 20
BINDING_REPLIES: Final = 5

Row = list[bytes | None]
Parameters = tuple[bytes | None, ...]

# Named, so as to leave the client's unnamed statement and portal alone. They are also closed
# first, because a failure of their last use will have skipped the closing.
_NAME: Final = b"pgguard.own"
_CLOSE_STATEMENT: Final = frontend.Close.build(target=b"S", name=_NAME)
CLOSE_BOTH: Final = frontend.Close.build(target=b"P", name=_NAME) + _CLOSE_STATEMENT
EXECUTE: Final = frontend.Execute.build(portal=_NAME, max_rows=0)
_NO_CODES: Final = b"\0\0"  # an empty list, of formats or of types
_BIND_HEAD: Final = (_NAME + b"\0") * 2 + _NO_CODES
_ENDING: Final = EXECUTE + CLOSE_BOTH


def _parse(sql: bytes) -> bytes:
    return frame(tags.PARSE, b"".join([_NAME, b"\0", sql, b"\0", _NO_CODES]))


def _bind(parameters: Parameters) -> bytes:
    return frame(tags.BIND, _BIND_HEAD + values.pack(parameters) + _NO_CODES)


def opening(sql: bytes) -> bytes:
    """The four messages after which `EXECUTE` runs the statement."""
    return CLOSE_BOTH + _parse(sql) + _bind(())


def binding(portal: bytes, sql: bytes) -> bytes:
    """Leaves a portal of that name, which outlasts its statement. It has `BINDING_REPLIES`."""
    bind = frame(tags.BIND, b"".join([portal, b"\0", _NAME, b"\0", _NO_CODES * 3]))
    close = frontend.Close.build(target=b"P", name=portal)
    return b"".join([close, _CLOSE_STATEMENT, _parse(sql), bind, _CLOSE_STATEMENT])


class Template:
    """What is the same in every run of a statement."""

    def __init__(self, sql: bytes) -> None:
        self.head = CLOSE_BOTH + _parse(sql)
        self.without_parameters = self.head + _bind(()) + _ENDING


@lru_cache(maxsize=256)
def _template(sql: bytes) -> Template:
    return Template(sql)


# Fails only in an aborted transaction, and so makes the server skip the Queries behind it.
TRIPWIRE: Final = _CLOSE_STATEMENT + _parse(b"SHOW ALL") + _CLOSE_STATEMENT
# Fails always, and aborts the transaction as any error would.
STUMBLE: Final = _CLOSE_STATEMENT + frame(tags.DESCRIBE, b"S" + _NAME + b"\0")


@mypyc_attr(acyclic=True)
class Hidden(Expected):
    """Messages of pgguard's, each of which is done with one reply that the client never sees."""

    def __init__(self, count: int) -> None:
        self.due = count
        self.failed = False
        self.error: Error | None = None

    def count_reply(self) -> None:
        self.due -= 1

    def fail(self, error: Error) -> None:
        self.failed = True
        self.error = error


@mypyc_attr(acyclic=True)
class Cancellation(Hidden):
    """`STUMBLE`, whose error stands for a cancel that found nothing running on the server."""


@mypyc_attr(acyclic=True)
class InternalQuery(Hidden):
    """A statement. If it fails, the server skips whatever follows it, a COMMIT too."""

    def __init__(
        self,
        sql: bytes,
        parameters: Parameters = (),
        awaited: bool = True,
        shows_notices: bool = False,
    ) -> None:
        super().__init__(7)
        self.sql = sql
        self.parameters = parameters
        self.awaited = awaited  # its guard must see the answer before anything more is sent
        self.shows_notices = shows_notices  # it may fire the client's deferred triggers
        self.rows: list[Row] = []
        self._size = 0

    def messages(self) -> bytes:
        template = _template(self.sql)
        if not self.parameters:
            return template.without_parameters
        return b"".join([template.head, _bind(self.parameters), _ENDING])

    def add_row(self, message: bytes) -> None:
        self._size += len(message)
        if self._size > MAX_RESULT_BYTES:
            raise ProtocolError("a statement of pgguard's own returned too much")
        self.rows.append(values.unpack(message, HEADER_BYTES))

    def value(self) -> bytes:
        return (self.rows[0][0] or b"") if self.rows and self.rows[0] else b""

    def table(self, columns: int) -> list[Row]:
        """The rows, if any. The statement's text says that each has at least so many values."""
        for row in self.rows:
            if len(row) < columns:
                raise _too_little()
        return self.rows

    def row(self, columns: int) -> Row:
        """The first values of a row that the statement's text says is there."""
        if not self.table(columns):
            raise _too_little()
        return self.rows[0][:columns]


# A guard's talk with the server: it yields statements, and goes on once the awaited are answered.
Exchange = Generator[list[InternalQuery], None, None]


def _too_little() -> ProtocolError:
    return ProtocolError("a statement of pgguard's own returned too little")
