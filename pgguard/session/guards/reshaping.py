"""Takes the pictures by which `evidence.catalog` follows what a transaction drops and alters.

A cursor keeps the catalog as a statement found it. It lives only while that runs: held any
longer, it would stall CREATE INDEX CONCURRENTLY on every table, and forbid COPY FREEZE.
"""

from collections.abc import Generator
from typing import Final

from pgguard.evidence import answers, probes
from pgguard.evidence.answers import Contents, Picture
from pgguard.evidence.catalog import Catalog, Hints
from pgguard.policy.decide import wording
from pgguard.session.guards.counting import Counting
from pgguard.session.guards.work import WAIT, Refused, Work
from pgguard.session.state.internal import Exchange, InternalQuery
from pgguard.sql.facts import Statement
from pgguard.sql.prepared import FUNCTION_CALL
from pgguard.wire.errors import Error

MAX_UNREAD: Final = 32
_NO_SUCH_CURSOR: Final = "34000"
_REWRITING: Final = ("ALTER TABLE", "CLUSTER", "DO", "CALL")
_MEDDLED: Final = "a function closed or moved pgguard's cursor"


class Reshaping:
    def __init__(self) -> None:
        self._catalog: Catalog | None = None  # until the catalog has changed
        self._unread: tuple[tuple[InternalQuery, Hints], ...] = ()
        self.count = 0  # of the statements so far
        self._may_have_rewritten = False

    def copy(self) -> "Reshaping":
        copy = Reshaping()
        copy._catalog, copy._unread = self._catalog, self._unread
        copy.count, copy._may_have_rewritten = self.count, self._may_have_rewritten
        return copy

    def catch_up(self, work: Work, counting: Counting) -> Exchange:
        """What has been read need not be pictured again."""
        if len(self._unread) >= MAX_UNREAD:
            yield WAIT
        if self._unread and not self._unread[-1][0].due:
            self._read(work, counting)

    def around(
        self, statement: Statement, was_empty: dict[int, bool]
    ) -> tuple[list[InternalQuery], list[InternalQuery]]:
        """What to send ahead of the statement, and right behind it."""
        settled = () if self._catalog is None else self._catalog.settled
        parameters = (probes.CATALOG, _array(settled).encode(), None)
        fetch = InternalQuery(probes.FETCH_EARLIER, awaited=False)
        self.count += 1
        self._unread = (*self._unread, (fetch, Hints.of(statement, was_empty, self.count)))
        declare = InternalQuery(probes.DECLARE_EARLIER, parameters, awaited=False)
        # A table that has a new file is truncated in place, which leaves the catalog as it is.
        runs_code = not (statement.plain or statement.defines)
        is_wanted = statement.truncates or (self._may_have_rewritten and runs_code)
        self._may_have_rewritten |= statement.command in _REWRITING
        ahead = [InternalQuery(probes.FORGET_CATALOG, awaited=False)] if is_wanted else []
        return [*ahead, declare], [fetch, InternalQuery(probes.CLOSE_EARLIER, awaited=False)]

    def conclude(
        self, work: Work, counting: Counting
    ) -> Generator[list[InternalQuery], None, Catalog]:
        """At the commit of a transaction that has changed the catalog."""
        catalog = self._read(work, counting)
        last = work.probe(probes.CATALOG, _array(catalog.settled))
        yield [last]
        work.memory.note_ddl()
        return catalog.then(answers.read(work.text_of(last), Picture), Hints())

    def _read(self, work: Work, counting: Counting) -> Catalog:
        catalog = self._catalog or Catalog(int(counting.catalog_counters(work).partition(" ")[0]))
        for fetch, hints in self._unread:
            if not fetch.rows:
                raise Refused(wording.unverifiable(_MEDDLED))
            if fetch.value():
                catalog = catalog.then(answers.read(work.text_of(fetch), Picture), hints)
                self._catalog = catalog
                work.memory.note_ddl()
        self._unread = ()
        return catalog


def needs_picture(work: Work, statement: Statement, could_write: bool) -> bool:
    """Plain DML could run DDL only through a trigger, which is too rare to pay for."""
    if statement is FUNCTION_CALL or statement.copies_in or statement.inert:
        return False  # the first two may still be streaming when they have been sent
    if not could_write:
        return statement.command.startswith("DISCARD")
    return not statement.plain or (work.memory.has_run_ddl and statement.command != "COPY")


def explain_error(own: InternalQuery, error: Error) -> None:
    if own.sql == probes.FETCH_EARLIER and error.sqlstate == _NO_SUCH_CURSOR:
        raise Refused(wording.unverifiable(_MEDDLED))


def ask_contents(work: Work, rows_by_oid: dict[int, int]) -> InternalQuery:
    pairs = [f'"{oid}":{rows}' for oid, rows in rows_by_oid.items()]
    return work.probe(probes.CONTENTS, f"{{{','.join(pairs)}}}")


def read_contents(work: Work, answered: InternalQuery) -> list[Contents]:
    return answers.read(work.text_of(answered) or "[]", list[Contents])


def _array(oids: frozenset[int] | tuple[()]) -> str:
    return f"{{{','.join([str(oid) for oid in oids])}}}"
