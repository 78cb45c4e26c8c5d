"""The queue of replies that the server owes, in the order that it will send them."""

from mypy_extensions import mypyc_attr

from pgguard.ledger.survey import Row
from pgguard.session.names import Names, Prepared
from pgguard.sql.facts import Statement


@mypyc_attr(acyclic=True)
class Expected:
    """One message sent to the server. Unless a subclass says otherwise, replies are forwarded."""


@mypyc_attr(acyclic=True)
class Definition(Expected):
    """A Parse or Bind, or with no `prepared`, a Close."""

    def __init__(self, names: Names, name: bytes, prepared: Prepared | None) -> None:
        self.names = names
        self.name = name
        self.prepared = prepared


@mypyc_attr(acyclic=True)
class Description(Expected):
    pass


@mypyc_attr(acyclic=True)
class Run(Expected):
    """An Execute of `portal`, or without one, a Query or FunctionCall."""

    def __init__(self, statements: tuple[Statement, ...], portal: Prepared | None) -> None:
        self.statements = statements
        self.portal = portal
        self.resumes = False  # it fetches more from a portal that has already started
        self.index = 0  # of the statement now running
        self.rows = 0
        self.hides_notices = False
        self.holds_tag = False  # the tag would imply a commit that is still to come
        # For a piece of a Query: the whole text, and where in it the piece starts.
        self.text = b""
        self.offset = 0

    def current(self) -> Statement | None:
        return self.statements[self.index] if self.index < len(self.statements) else None


@mypyc_attr(acyclic=True)
class Ready(Expected):
    """A Sync. Its ReadyForQuery is hidden: the session sends its own when the request is over."""


@mypyc_attr(acyclic=True)
class Own(Expected):
    """A statement of pgguard's, whose replies are hidden and whose rows are kept."""

    def __init__(self, shows_notices: bool) -> None:
        self.shows_notices = shows_notices  # it may fire the client's deferred triggers
        self.rows: list[Row] = []
        self.size = 0
        self.closes_due = 4  # the last CloseComplete ends its replies
        self.failed = False

    def value(self) -> bytes:
        return (self.rows[0][0] or b"") if self.rows and self.rows[0] else b""


class Queue:
    def __init__(self) -> None:
        self._entries: list[Expected] = []
        self._next = 0
        self.head: Expected | None = None

    def push(self, expected: Expected) -> None:
        if self.head is None:
            self.head = expected
        else:
            self._entries.append(expected)

    def pop(self) -> None:
        if self._next < len(self._entries):
            self.head = self._entries[self._next]
            self._next += 1
            return
        self.head = None
        if self._next:
            self._entries.clear()
            self._next = 0

    def depth(self) -> int:
        """How many messages have been sent since the queue was last empty."""
        return len(self._entries)

    def waiting(self) -> list[Expected]:
        head = self.head
        return [] if head is None else [head, *self._entries[self._next :]]

    def drop_until_sync(self) -> list[Expected]:
        """After an error in the extended protocol, the server discards all of these."""
        dropped: list[Expected] = []
        while (head := self.head) is not None and not isinstance(head, Ready):
            dropped.append(head)
            self.pop()
        return dropped
