"""What guards keep from one of a session's transactions to the next. A reload empties it."""

from typing import Final

from pgguard.session.state.internal import InternalQuery
from pgguard.sql.facts import Statement

MAX_TRACED_TABLES: Final = 1000
MAX_ROUTINES: Final = 1000


class Unflushed:
    """The session's writes that the server's counters may still include, each by its number."""

    def __init__(self, after_reload: bool) -> None:
        self._idles = -1  # the server's, when these were made; one more, and they are flushed
        self.writes = 1 if after_reload else 0  # whatever ran under the earlier policy
        self.latest_untraced = self.writes  # of those that may reach tables which they do not name
        self._latest_by_table: dict[str, int] = {}

    def start_transaction(self, idles: int) -> None:
        if self._idles >= 0 and idles != self._idles:
            self.writes = self.latest_untraced = 0
            self._latest_by_table.clear()
        self._idles = idles

    def count(self, statement: Statement) -> None:
        self.writes += 1
        if not statement.plain or len(self._latest_by_table) >= MAX_TRACED_TABLES:
            self.latest_untraced = self.writes
        else:
            for table in statement.targets:
                self._latest_by_table[table.name] = self.writes

    def tables_since(self, write: int) -> list[str]:
        return [name for name, latest in self._latest_by_table.items() if latest > write]


class Memory:
    def __init__(self, after_reload: bool) -> None:
        self.unflushed = Unflushed(after_reload)
        self.is_pooled: bool | None = None
        self.ledger_check: InternalQuery | None = None
        # A session that has run DDL may have temporary tables, which a trigger can drop.
        self.has_run_ddl = after_reload
        # The checks that, when last asked, read nothing that ignores a snapshot.
        self.snapshot_suffices: frozenset[str] = frozenset()
        self.without_setval: set[str] = set()  # the bare names of routines
        self.deferred: list[InternalQuery] | None = None

    def learn_pooling(self, is_pooled: bool) -> None:
        self.is_pooled = is_pooled

    def check_ledger(self, check: InternalQuery | None) -> None:
        self.ledger_check = check

    def note_ddl(self) -> None:
        self.has_run_ddl = True
        self.without_setval.clear()

    def learn_no_setval(self, routines: list[str]) -> None:
        if len(self.without_setval) < MAX_ROUTINES:
            self.without_setval.update(routines)

    def learn_check(self, name: str, snapshot_suffices: bool) -> None:
        others = self.snapshot_suffices - {name}
        self.snapshot_suffices = others | {name} if snapshot_suffices else others

    def run_after_commit(self, statements: list[InternalQuery] | None) -> None:
        """They run once a request ends outside a transaction. The client sees none fail."""
        self.deferred = statements
