"""Finds out what the transaction has changed, by whatever route, for the guards that need it."""

from typing import ClassVar, Final

from pgguard.ledger import survey
from pgguard.ledger.changes import (
    Change,
    Earlier,
    Tally,
    find_changes,
    less,
    read_earlier,
    read_tally,
)
from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.policy.decide.rules import Coverage
from pgguard.policy.file.model import Profile
from pgguard.session.guards.base import Guard, Refused, Rounds, Work, send
from pgguard.session.guards.deferred import DeferredTriggers
from pgguard.session.server.own import Own
from pgguard.sql.facts import Statement
from pgguard.wire.errors import Error

MAX_TRACED_TABLES: Final = 1000
_NO_SUCH_CURSOR: Final = "34000"


class Unflushed:
    """The session's writes that the server's counters may still include, each by its number."""

    def __init__(self) -> None:
        self._idles = -1  # the server's, when these were made; one more, and they are flushed
        self.writes = 0
        self.latest_by_table: dict[str, int] = {}
        self.latest_untraced = 0  # of the writes that may reach tables which they do not name

    def start_transaction(self, idles: int, after_reload: bool) -> None:
        if self._idles < 0 and after_reload:
            self.writes = self.latest_untraced = 1  # whatever ran under the earlier policy
        elif idles != self._idles:
            self.writes = self.latest_untraced = 0
            self.latest_by_table.clear()
        self._idles = idles

    def count(self, statement: Statement) -> None:
        self.writes += 1
        if not statement.plain or len(self.latest_by_table) >= MAX_TRACED_TABLES:
            self.latest_untraced = self.writes
        else:
            for table in statement.targets:
                self.latest_by_table[table.name] = self.writes


class Pooling:
    """Whether a pooler stands behind the proxy, which stays so for the life of a session."""

    def __init__(self) -> None:
        self._asked: Own | None = None

    def is_ruled_out(self) -> bool:
        asked = self._asked
        return asked is not None and len(asked.rows) == 1 and asked.rows[0][-1:] == [b"f"]

    def learn_from(self, asked: Own) -> None:
        self._asked = asked


class Baseline:
    """What to take off the server's counters. It can be read once `counters` is answered."""

    def __init__(self, counters: Own, earlier: Tally, kept: Tally) -> None:
        self.counters = counters
        self._earlier = earlier
        self._kept = kept  # the part of the counters that is still this transaction's work

    def tally(self) -> Tally:
        return {**self._earlier, **less(read_tally(self.counters.value()), self._kept)}


class Mark:
    """The survey as it stood at a savepoint."""

    def __init__(self, baseline: Baseline, writes: int, has_cursor: bool, saw_write: bool) -> None:
        self.counters = Own(survey.COUNTERS, awaited=False)
        self.baseline = baseline
        self.writes = writes
        self.has_cursor = has_cursor
        self.saw_write = saw_write


class Survey(Guard):
    order: ClassVar[int] = 10
    needs: ClassVar[tuple[type[Guard], ...]] = (DeferredTriggers,)

    @staticmethod
    def coverage(profile: Profile) -> Coverage:
        return Coverage.NONE

    def __init__(self, work: Work) -> None:
        super().__init__(work)
        self.changes: list[Change] = []  # known from the second round before the commit
        by_name = bool(work.profile.checks or work.profile.approve_tables)
        self._sql = survey.WITH_FAMILIES if by_name else survey.WITHOUT_FAMILIES
        self._unflushed = work.memory.recall(Unflushed)
        self._baseline: Baseline | None = None  # until a query has run, nothing can have changed
        self._marks: dict[int, Mark] = {}
        self._has_cursor = False
        self._saw_write = False  # CLOSE ALL takes the cursor, and leaves this
        self._earlier: list[Earlier] = []
        self._after_reads: tuple[Own, Baseline] | None = None

    def before_first_query(self) -> Rounds:
        self._unflushed.start_transaction(self.work.server.idles, self.work.memory.after_reload)
        self._baseline = Baseline(self._read_counters(0, True), {}, {})
        yield [self._baseline.counters]

    def before_write(self, statement: Statement, identity: bytes) -> Rounds | None:
        self._unflushed.count(statement)
        if self._has_cursor or self._baseline is None:
            return None
        self._has_cursor = True
        batch = [Own(survey.DECLARE_EARLIER, (self._sql.earlier,), awaited=False)]
        if self.work.profile.checks and not self._saw_write and self.work.follows_a_query():
            batch.append(Own(self._sql.locked, awaited=False))
            self._after_reads = (batch[-1], self._baseline)
        self._saw_write = True
        return send(*batch)

    def before_savepoint(self, depth: int) -> Rounds:
        if self._baseline is not None:
            mark = Mark(self._baseline, self._unflushed.writes, self._has_cursor, self._saw_write)
            self._marks[depth] = mark
            yield [mark.counters]

    def after_rollback_to(self, depth: int) -> Rounds:
        mark = self._marks.get(depth)
        self._has_cursor = self._has_cursor and mark is not None and mark.has_cursor
        self._saw_write = mark is not None and mark.saw_write
        if self._baseline is None:
            return
        if mark is None:  # the savepoint came before any query
            yield from self.before_first_query()
        elif self._unflushed.writes > mark.writes:
            kept = less(read_tally(mark.counters.value()), mark.baseline.tally())
            counters = self._read_counters(mark.writes, False)
            self._baseline = Baseline(counters, self._baseline.tally(), kept)
            yield [counters]

    def before_close_all(self) -> Rounds:
        if self._has_cursor:
            earlier = Own(survey.FETCH_EARLIER)
            yield [earlier, Own(survey.CLOSE_EARLIER)]
            self._has_cursor = False
            self._earlier += read_earlier(self.work.dialect.decode(earlier.value()))

    def before_commit(self) -> Rounds:
        if self._baseline is None:
            return
        locked = Own(self._sql.locked)
        if self._has_cursor:
            earlier = Own(survey.FETCH_EARLIER)
        else:
            earlier = Own(survey.EARLIER, (self._sql.earlier,))
        yield [locked, earlier]
        if locked.value() != b"on":
            raise Refused(_unverifiable("track_counts is off"))
        self._earlier += read_earlier(self.work.dialect.decode(earlier.value()))
        xid = locked.row(survey.LOCKED_COLUMNS)[-1]
        self.work.attempt.note_transaction_id(self.work.dialect.decode(xid))
        self.changes = self._changes_in(locked, self._baseline)
        self.work.attempt.note_changes({change.name: change.rows for change in self.changes})

    def changed_by_reads(self) -> list[Change]:
        """What plain reads had changed, through views, ahead of the first visible write."""
        if self._after_reads is None:
            return []
        changes = self._changes_in(self._after_reads[0], self._after_reads[1])
        return [change for change in changes if change.rows or change.emptied]

    def on_error(self, own: Own, error: Error) -> Rounds | None:
        if own.sql == survey.FETCH_EARLIER and error.sqlstate == _NO_SUCH_CURSOR:
            raise Refused(_unverifiable("a function closed pgguard's cursors"))
        return None

    def _read_counters(self, since: int, at_begin: bool) -> Own:
        """Of the tables that the writes after number `since` can have reached."""
        work = self.work
        unflushed = self._unflushed
        tables = [name for name, write in unflushed.latest_by_table.items() if write > since]
        sql, values = survey.counters(
            None if unflushed.latest_untraced > since else tables,
            work.server.pid if at_begin else None,
            work.dialect.current.version,
        )
        pooling = work.memory.recall(Pooling)
        if sql is survey.SCAN_IF_POOLED and pooling.is_ruled_out():
            return Own(survey.ONLY_FLUSH, awaited=False)
        own = Own(sql, tuple([work.dialect.encode(value) for value in values]), awaited=False)
        if sql is survey.SCAN_IF_POOLED:
            pooling.learn_from(own)
        return own

    def _changes_in(self, locked: Own, baseline: Baseline) -> list[Change]:
        rows = locked.table(survey.LOCKED_COLUMNS)
        return find_changes(rows, self._earlier, baseline.tally(), self.work.dialect.codec)


def _unverifiable(cause: str) -> Refusal:
    return Refusal(
        Rule.CHECK_FAILED,
        f"What this transaction changed cannot be verified, because {cause}.",
        "If you brought that about, send the unit again without it; "
        "otherwise stop and tell an operator.",
    )
