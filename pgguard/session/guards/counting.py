"""Keeps the baseline that turns the server's row counters into this transaction's own.

The counters include earlier transactions until the backend flushes them, and work that ROLLBACK TO
undid. Each transaction has the server flush when it is next idle, so most need read no baseline.
"""

import json
from functools import lru_cache
from typing import Final

from pgguard.evidence import probes
from pgguard.evidence.counters import Tally, less, read_tally
from pgguard.evidence.from_server import Account
from pgguard.schema import calls
from pgguard.session.guards import ledger
from pgguard.session.guards.work import Work
from pgguard.session.state.internal import InternalQuery

_NO_TALLY: Final[Tally] = {}


class Baseline:
    """What to take off the server's counters. It can be read once `counters` is answered."""

    def __init__(self, counters: InternalQuery, earlier: Tally, kept: Tally) -> None:
        self._counters = counters
        self._earlier = earlier
        self._kept = kept  # the part of the counters that is still this transaction's work

    def tally(self) -> Tally:
        return {**self._earlier, **less(read_tally(self._counters.value()), self._kept)}


class Counting:
    def __init__(self) -> None:
        self._begin: InternalQuery | None = None  # until a query has run, nothing can have changed
        self._baseline: Baseline | None = None
        # As of the savepoint that this copy belongs to: the account, and the number of writes.
        self._account: InternalQuery | None = None
        self._writes = 0

    def copy(self) -> "Counting":
        copy = Counting()
        copy._begin, copy._baseline = self._begin, self._baseline
        copy._account, copy._writes = self._account, self._writes
        return copy

    def has_begun(self) -> bool:
        return self._begin is not None

    def begin(self, work: Work) -> list[InternalQuery]:
        memory = work.memory
        memory.unflushed.start_transaction(work.server.idles)
        can_flush = work.dialect.current.version >= probes.FIRST_TO_FLUSH
        # Other profiles must go on working in a session whose ledger has gone.
        uses_ledger = work.rules.journals and ledger.is_current(work)
        sql = _begin_sql(work.rules.journals, can_flush, uses_ledger)
        self._begin = InternalQuery(sql, awaited=False)
        counters: InternalQuery | None
        if memory.is_pooled is None and can_flush and not memory.unflushed.writes:
            pid = b"%d" % work.server.pid
            counters = InternalQuery(
                probes.RUN_IF_POOLED, (probes.COUNTERS, pid, None), awaited=False
            )
        else:
            # A pooler's backend may come from another client.
            counters = _read_counters(work, 0, memory.is_pooled is not False or not can_flush)
        if counters is None:
            return [self._begin]
        self._baseline = Baseline(counters, _NO_TALLY, _NO_TALLY)
        return [self._begin, counters]

    def before_savepoint(self, work: Work) -> list[InternalQuery]:
        if self._begin is None:
            return []
        self._account = ask_account(work, False)
        self._writes = work.memory.unflushed.writes
        return [self._account]

    def after_rollback_to(self, work: Work) -> list[InternalQuery]:
        counters = _read_counters(work, self._writes, False)
        if counters is None or self._account is None:
            return []
        earlier = self.baseline()
        kept = less(read_account(work, self._account).tally(), earlier)
        self._baseline = Baseline(counters, earlier, kept)
        return [counters]

    def baseline(self) -> Tally:
        return _NO_TALLY if self._baseline is None else self._baseline.tally()

    def catalog_counters(self, work: Work) -> str:
        """As they were when the transaction began. Ask once that has been answered."""
        assert self._begin is not None
        counters, pid = self._begin.row(2)
        if work.memory.is_pooled is None:
            work.memory.learn_pooling(pid != b"%d" % work.server.pid)
        return (counters or b"").decode()


@lru_cache
def _begin_sql(journals: bool, can_flush: bool, uses_ledger: bool) -> bytes:
    bare = [probes.BEGIN] + [calls.START_RECORDING] * journals
    columns = [calls.BEGIN_RECORDING] if uses_ledger else bare
    return b", ".join(columns + [probes.FLUSH_WHEN_IDLE] * can_flush)


def _read_counters(work: Work, since: int, of_all: bool) -> InternalQuery | None:
    """Of the tables that the writes after number `since` can have reached, if there were any."""
    unflushed = work.memory.unflushed
    if of_all or unflushed.latest_untraced > since:
        return work.probe(probes.COUNTERS, awaited=False)
    if unflushed.writes <= since:
        return None
    tables = json.dumps(unflushed.tables_since(since), ensure_ascii=False)
    return work.probe(probes.COUNTERS_REACHED, tables, awaited=False)


def ask_account(work: Work, awaited: bool) -> InternalQuery:
    """The ledger holds the same probe as a function, whose plan the server keeps."""
    if ledger.is_current(work):
        return InternalQuery(calls.gather(False, False, False), awaited=awaited)
    return work.probe(probes.ACCOUNT, awaited=awaited)


def read_account(work: Work, answered: InternalQuery) -> Account:
    journal = answered.row(2)[1] if answered.sql != probes.RUN else None
    return Account(work.text_of(answered), work.dialect.decode(journal))
