"""Statements that reach every row of a table: what their names stand for, and what was there."""

import json
from collections.abc import Generator
from typing import Final

from pgguard.evidence import answers, probes
from pgguard.evidence.answers import Target
from pgguard.evidence.catalog import Catalog
from pgguard.evidence.definitions import add_sweep
from pgguard.evidence.model import Evidence
from pgguard.policy.decide import wording
from pgguard.policy.decide.pins import identifier
from pgguard.session.guards.reshaping import ask_contents, read_contents
from pgguard.session.guards.work import Refused, Work
from pgguard.session.state.internal import Exchange, InternalQuery
from pgguard.sql.facts import Statement, Sweep

MAX_SWEEPS: Final = 10_000
_SAVEPOINT: Final = b' SAVEPOINT "pgguard.look"'


class Resolved:
    """A sweep and the answer that says what its name stood for, linked to the one before."""

    def __init__(self, sweep: Sweep, answer: InternalQuery, earlier: "Resolved | None") -> None:
        self.sweep = sweep
        self.answer = answer
        self.earlier = earlier
        self.count: int = 1 if earlier is None else earlier.count + 1


class Sweeps:
    def __init__(self) -> None:
        self._latest: Resolved | None = None
        self._known: set[tuple[Sweep, int]] = set()  # while names surely mean what they did

    def copy(self) -> "Sweeps":
        copy = Sweeps()
        copy._latest = self._latest
        return copy

    def forget_names(self) -> None:
        self._known.clear()

    def before_write(
        self, work: Work, statement: Statement
    ) -> Generator[list[InternalQuery], None, dict[int, bool]]:
        """For a TRUNCATE, gives for each table that it reaches whether that was empty."""
        if work.profile.destructive == "refuse" and not work.may_have_savepoint():
            yield from _refuse_what_is_certain(work, statement)
        if statement.truncates:
            return (yield from _before_truncation(work, statement))
        if work.profile.destructive == "allow":
            return {}
        for sweep in statement.sweeps:
            # Such as Knex's lock, of one row.
            is_spared = sweep.verb == "update" and work.rules.is_exempt(statement)
            if is_spared or (sweep, work.settings.changes) in self._known:
                continue
            self._known.add((sweep, work.settings.changes))
            self._latest = Resolved(sweep, _resolve(work, sweep, False, False), self._latest)
            if self._latest.count > MAX_SWEEPS:
                remedy = "Give them a WHERE, or send fewer in one transaction."
                raise Refused(wording.too_many("statements with no WHERE", MAX_SWEEPS, remedy))
            yield [self._latest.answer]
        return {}

    def add_to(self, work: Work, evidence: Evidence, catalog: Catalog | None) -> None:
        in_order: list[Resolved] = []
        each = self._latest
        while each is not None:
            in_order.append(each)
            each = each.earlier
        for resolved in reversed(in_order):
            target = _target(work, resolved.answer)
            if target is not None:
                add_sweep(evidence, resolved.sweep, target, catalog)


def _resolve(work: Work, sweep: Sweep, cascades: bool, awaited: bool) -> InternalQuery:
    name = ".".join([identifier(part) for part in (sweep.table.schema, sweep.table.name) if part])
    facts = {"columns": sweep.columns, "descends": sweep.descends, "cascades": cascades}
    return work.probe(probes.TARGET, json.dumps(facts, ensure_ascii=False), name, awaited)


def _target(work: Work, answered: InternalQuery) -> Target | None:
    return answers.read(work.text_of(answered), Target) if answered.value() else None


def _before_truncation(
    work: Work, statement: Statement
) -> Generator[list[InternalQuery], None, dict[int, bool]]:
    """The tables are locked first, as TRUNCATE is about to, so that no row can arrive unseen."""
    asked = [_resolve(work, sweep, statement.restructures, True) for sweep in statement.sweeps]
    yield asked
    locks: list[InternalQuery] = []
    was_empty: dict[int, bool] = {}
    stored: dict[int, int] = {}
    for sweep, answer in zip(statement.sweeps, asked, strict=True):
        target = _target(work, answer)
        for table in [] if target is None else target.reached:
            if table.is_lockable:
                only = "" if sweep.descends else "ONLY "
                locks.append(InternalQuery(work.dialect.encode(f"LOCK TABLE {only}{table.name}")))
            if table.kind == "r":
                stored[table.oid] = 0
            elif table.kind == "f":
                was_empty[table.oid] = False
    if stored:
        contents = ask_contents(work, stored)
        yield [*locks, contents]
        was_empty |= {each.oid: each.is_empty for each in read_contents(work, contents)}
    return was_empty


def _refuse_what_is_certain(work: Work, statement: Statement) -> Exchange:
    """What is sure to be refused at COMMIT need not run, or queue for its locks."""
    drops = statement.command == "DROP TABLE"
    sweeps = [each for each in statement.sweeps if each.verb in ("delete", "truncate")]
    if drops:
        sweeps = [Sweep("drop", table, ()) for table in statement.targets]
    asked = [_resolve(work, sweep, False, True) for sweep in sweeps]
    if asked:
        yield asked
    for answer in asked:
        target = _target(work, answer)
        if target is None or not target.is_table or target.is_temporary or target.is_locked:
            continue
        if drops:
            raise Refused(wording.destructive([f"drop table {target.name}"]))
        # The savepoint frees the lock that looking takes, which TRUNCATE would have to upgrade.
        contents = ask_contents(work, {each.oid: 0 for each in target.reached if each.kind == "r"})
        undo = [InternalQuery(b"ROLLBACK TO" + _SAVEPOINT), InternalQuery(b"RELEASE" + _SAVEPOINT)]
        yield [InternalQuery(_SAVEPOINT), contents, *undo]
        if any(each.has_more for each in read_contents(work, contents)):
            words = "truncate" if statement.truncates else "delete every row of"
            raise Refused(wording.destructive([f"{words} {target.name}"]))
