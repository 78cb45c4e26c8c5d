"""One Query, or the extended-protocol messages up to a Sync."""

from typing import Final

from pgguard.session.state.failure import Failure
from pgguard.sql.facts import Statement

_TRANSACTION_ROLLBACK: Final = "40"  # the class of SQLSTATE


class Request:
    def __init__(self) -> None:
        self.number = 0
        self.started = 0.0  # 0 between requests
        self.is_sent = False  # all of it, and it ends once the server has answered
        self.failure: Failure | None = None
        self.must_wait = False  # the next plan depends on a reply that is still due
        self.cancelled = False  # by the client, and no error has come of it yet
        self.sandboxed = False  # a read-only wrapper has run in it
        self.has_committed = False
        self.has_read_savepoint = False
        self.crowded = False  # it has more than one statement
        self._subject: Statement | None = None
        self._executed = False

    def start(self, now: float) -> None:
        self.number += 1
        self.started = now
        self.must_wait = self.cancelled = self.sandboxed = self.has_committed = False
        self.has_read_savepoint = self.crowded = self._executed = False
        self._subject = None

    def end(self) -> None:
        self.started = 0.0
        self.failure = None

    def fail(self, failure: Failure) -> None:
        self.failure = failure

    def set_sent(self, is_sent: bool) -> None:
        self.is_sent = is_sent

    def set_must_wait(self, must_wait: bool) -> None:
        self.must_wait = must_wait

    def set_cancelled(self, cancelled: bool) -> None:
        self.cancelled = cancelled

    def set_sandboxed(self, sandboxed: bool) -> None:
        self.sandboxed = sandboxed

    def set_read_savepoint(self, is_open: bool) -> None:
        self.has_read_savepoint = is_open

    def can_undo_read(self) -> bool:
        """Not after a serialization failure or a deadlock, which only a new transaction cures."""
        failure = self.failure
        is_conflict = failure is not None and failure.sqlstate.startswith(_TRANSACTION_ROLLBACK)
        return self.has_read_savepoint and not self.crowded and not is_conflict

    def note_commit(self) -> None:
        self.has_committed = True

    def mention(self, statement: Statement | None, executes: bool) -> None:
        if self._subject is None and not self._executed:
            self._subject = statement
        elif self._executed or self._subject is not statement:
            self.crowded = True
        self._executed = self._executed or executes
