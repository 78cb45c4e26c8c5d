"""The queue of replies that the server owes, in the order that it will send them."""

from enum import Enum
from typing import Final

from mypy_extensions import mypyc_attr

from pgguard.session.state.names import Names, Prepared
from pgguard.session.state.sources import Signature
from pgguard.sql.facts import Statement
from pgguard.sql.masking.rewritten import Rewritten

_TIDY_AFTER: Final = 4096


@mypyc_attr(acyclic=True)
class Expected:
    """One message sent to the server. Unless a subclass says otherwise, replies are forwarded."""


@mypyc_attr(acyclic=True)
class Definition(Expected):
    """A Parse or Bind, or with no `prepared`, a Close."""

    def __init__(
        self,
        names: Names,
        name: bytes,
        prepared: Prepared | None,
        rewritten: Rewritten | None = None,
    ) -> None:
        self.names = names
        self.name = name
        self.prepared = prepared
        self.rewritten = rewritten


@mypyc_attr(acyclic=True)
class Description(Expected):
    """With a `signature` to fill, it is pgguard's own, and hidden unless it fails."""

    def __init__(self, signature: Signature | None) -> None:
        self.signature = signature


DESCRIPTION: Final = Description(None)


class Replying(Enum):
    """What becomes of a statement's replies."""

    AS_THEY_ARE = "as they are"
    WITHOUT_NOTICES = "without notices"  # a BEGIN would be warned of the wrapper that it takes over
    TAG_AFTER_COMMIT = "tag after commit"  # the tag would imply the wrapper's commit


@mypyc_attr(acyclic=True)
class Run(Expected):
    """An Execute of `portal`, or without one, a Query or FunctionCall."""

    def __init__(
        self, statements: tuple[Statement, ...], portal: Prepared | None, replying: Replying
    ) -> None:
        self.statements = statements
        self.portal = portal
        self.replying = replying
        self.accounted = False  # its completion changes nothing: it was assumed, or is resumed
        self.index = 0  # of the statement now running
        self._rows = 0
        self._bytes = 0
        # For a later piece of a Query: the whole text, and where in it the piece starts.
        self.text = b""
        self.offset = 0
        self.rewritten: Rewritten | None = None  # what masking made of its text

    def current(self) -> Statement | None:
        return self.statements[self.index] if self.index < len(self.statements) else None

    def advance(self) -> None:
        self.index += 1
        self._rows = self._bytes = 0

    def count_row(self) -> int:
        """The rows so far. A portal's count goes on from one Execute to the next."""
        self._rows += 1
        return self._rows if self.portal is None else self.portal.count_row()

    def count_bytes(self, size: int) -> int:
        self._bytes += size
        return self._bytes if self.portal is None else self.portal.count_bytes(size)

    def account(self) -> None:
        self.accounted = True

    def locate(self, text: bytes, offset: int, rewritten: Rewritten | None) -> None:
        self.rewritten = rewritten
        self.text = text if offset else b""
        self.offset = offset


@mypyc_attr(acyclic=True)
class Ready(Expected):
    """A Sync. Its ReadyForQuery is hidden: the session sends its own when the request is over."""


class Queue:
    """A list and an index, which compiled code reads without calling into Python."""

    def __init__(self) -> None:
        self._entries: list[Expected] = []
        self._next = 0
        self.head: Expected | None = None

    def push(self, expected: Expected) -> None:
        if self.head is None:
            self.head = expected
        else:
            self._entries.append(expected)

    def advance(self) -> None:
        if self._next < len(self._entries):
            self.head = self._entries[self._next]
            self._next += 1
            if self._next >= _TIDY_AFTER:
                del self._entries[: self._next]
                self._next = 0
            return
        self.head = None
        if self._next:
            self._entries.clear()
            self._next = 0

    def depth(self) -> int:
        return len(self._entries) - self._next

    def waiting(self) -> list[Expected]:
        head = self.head
        return [] if head is None else [head, *self._entries[self._next :]]

    def drop_until_sync(self) -> list[Expected]:
        """After an error in the extended protocol, the server discards all of these."""
        dropped: list[Expected] = []
        while (head := self.head) is not None and not isinstance(head, Ready):
            dropped.append(head)
            self.advance()
        return dropped
