"""Keeps what `before` and `unchanged` checks would have given ahead of the first write.

Nothing is read, locked or even planned for them unless the check turns out to apply: see
`ledger.check_sql`.
"""

import json
from typing import ClassVar, Final

from pgguard.ledger import check_sql
from pgguard.ledger.check_sql import CheckSql, Values, read_xml
from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.policy.decide.rules import Coverage
from pgguard.policy.file.model import Check, Profile
from pgguard.session.guards.base import WAIT, Guard, Refused, Rounds, Work
from pgguard.session.guards.survey import Survey
from pgguard.session.server.own import Own
from pgguard.sql.facts import Kind, Statement
from pgguard.wire.errors import Error

CANNOT_RUN: Final = "Stop, and tell an operator that this check cannot be run."
_TRANSIENT_CLASSES: Final = ("40", "53", "55", "57")


class SnapshotSuffices:
    """The checks that, when last asked, read nothing that ignores a snapshot."""

    def __init__(self) -> None:
        self._names: set[str] = set()

    def holds_for(self, check: Check) -> bool:
        return check.name in self._names

    def learn(self, check: Check, holds: bool) -> None:
        (self._names.add if holds else self._names.discard)(check.name)


class First:
    """One check's first value: in its cursor, or already out of it, or taken at once."""

    def __init__(
        self, check: Check, sql: CheckSql, if_live: Own | None, scope: Own, changes: int
    ) -> None:
        self.check = check
        self.sql = sql
        self.if_live = if_live
        self.scope = scope  # the role and custom settings, which row security may go by
        self.changes = changes  # of settings, until then
        self.fetched: Own | None = None

    def is_in_cursor(self) -> bool:
        is_live = self.if_live is not None and bool(self.if_live.value())
        return not is_live and (self.fetched is None or self.fetched.due > 0)


class FirstValues(Guard):
    order: ClassVar[int] = 25
    needs: ClassVar[tuple[type[Guard], ...]] = (Survey,)

    @staticmethod
    def coverage(profile: Profile) -> Coverage:
        return Coverage.NONE

    def __init__(self, work: Work) -> None:
        super().__init__(work)
        self._known = work.memory.recall(SnapshotSuffices)
        self._firsts: dict[str, First] | None = None
        self._firsts_at: dict[int, dict[str, First] | None] = {}
        self._asked: list[tuple[Own, Check]] = []

    def before_write(self, statement: Statement, identity: bytes) -> Rounds | None:
        is_settled = self._firsts is not None and statement.plain
        return None if is_settled else self._keep_first_values(statement)

    def _keep_first_values(self, statement: Statement) -> Rounds:
        if self._firsts is None:
            self._firsts = {}
            batch = self._declare(self._firsts)
            if batch:
                yield batch
        if statement.restructures:
            yield from self._empty_cursors(self._in_cursors())
        elif statement.tables and (statement.kind is Kind.DDL or statement.kind is Kind.ADMIN):
            yield from self._before_changing(sorted({table.name for table in statement.tables}))

    def before_savepoint(self, depth: int) -> Rounds | None:
        self._firsts_at[depth] = self._firsts
        return None

    def after_rollback_to(self, depth: int) -> Rounds | None:
        self._firsts = self._firsts_at[depth]
        return None

    def before_close_all(self) -> Rounds | None:
        return self._empty_cursors(self._in_cursors())

    def before_commit(self) -> Rounds | None:
        return self._learn() if self._firsts else None

    def on_error(self, own: Own, error: Error) -> Rounds | None:
        for asked, check in self._asked:
            if asked is own:
                blame_check(self.work, check, error)
        return None

    def sql_of(self, check: Check) -> CheckSql:
        number = [each is check for each in self.work.profile.checks].index(True)
        query = check.unchanged or check.before or check.after or ""
        try:
            return check_sql.check_sql(number, query, check.tables, self.work.dialect.codec)
        except UnicodeEncodeError:
            raise check_failed(check, "client_encoding cannot spell it", CANNOT_RUN) from None

    def ask(self, check: Check, own: Own) -> Own:
        """Makes an error of this statement the check's failure."""
        self._asked.append((own, check))
        return own

    def fetch(self, check: Check) -> list[Own]:
        """What must be answered, under `pinned`, before `value` can be asked."""
        first = (self._firsts or {}).get(check.name)
        if first is None or not first.is_in_cursor():
            return []
        first.fetched = self.ask(check, Own(first.sql.fetch))
        if first.changes == self.work.settings.changes:
            return [first.fetched]
        names = self._scope_names()
        enter = Own(check_sql.ENTER_SCOPE, (names, first.scope.value()))
        restore = Own(check_sql.RESTORE_SCOPE, (names,))
        return [Own(check_sql.SAVE_SCOPE, (names,)), self.ask(check, enter), first.fetched, restore]

    def value(self, check: Check) -> Values:
        first = (self._firsts or {}).get(check.name)
        read_first = self.work.peer(Survey).changed_by_reads()
        if first is None or any(not each.family.isdisjoint(check.tables) for each in read_first):
            self.sql_of(check)
            raise _came_late(check)
        codec = self.work.dialect.codec
        if first.if_live is not None and first.if_live.value():
            return read_xml(first.if_live.value(), codec)
        assert first.fetched is not None
        values, facts = first.fetched.row(2)
        is_live, was_replaced, reach = read_xml(facts, codec)[0]
        if any(str(each.oid) in (reach or "").split() for each in read_first):
            raise _came_late(check)
        if is_live == "t":
            self._known.learn(check, False)
            raise check_failed(
                check, "what it reads was redefined meanwhile", "Send the unit again."
            )
        if was_replaced == "t":
            raise check_failed(
                check,
                "a table that it reads was truncated or rewritten, by a function or by another "
                "session, before its first value could be taken",
                "Send the unit again, with any TRUNCATE or ALTER TABLE as a statement of its own.",
            )
        return read_xml(values, codec)

    def _declare(self, firsts: dict[str, First]) -> list[Own]:
        cursors: list[Own] = []
        at_once: list[Own] = []
        checks = [check for check in self.work.profile.checks if check.before or check.unchanged]
        if not checks:
            return []
        scope = Own(check_sql.READ_SCOPE, (self._scope_names(),), awaited=False)
        for check in checks:
            try:
                sql = self.sql_of(check)
            except Refused:
                continue  # that is said if the check applies
            cursors.append(self.ask(check, Own(sql.declare, sql.declare_parameters, awaited=False)))
            if_live = None
            if not self._known.holds_for(check):
                if_live = self.ask(check, Own(sql.value_if_live, (sql.value,), awaited=False))
                at_once.append(if_live)
            firsts[check.name] = First(check, sql, if_live, scope, self.work.settings.changes)
        return [scope, *cursors, *pinned(at_once)] if cursors else []

    def _scope_names(self) -> bytes:
        names = ["role", *self.work.settings.names]
        return self.work.dialect.encode(json.dumps(names, ensure_ascii=False))

    def _learn(self) -> Rounds:
        yield WAIT
        for first in (self._firsts or {}).values():
            if first.if_live is not None:
                self._known.learn(first.check, not first.if_live.value())

    def _in_cursors(self) -> list[First]:
        return [first for first in (self._firsts or {}).values() if first.is_in_cursor()]

    def _before_changing(self, tables: list[str]) -> Rounds:
        """DDL can change what an old snapshot shows, so a value in its reach is taken now."""
        firsts = self._in_cursors()
        names = (self.work.dialect.encode(json.dumps(tables, ensure_ascii=False)),)
        reached = [Own(first.sql.reaches_any, names) for first in firsts]
        if reached:
            yield pinned(reached)
            pairs = zip(firsts, reached, strict=True)
            yield from self._empty_cursors([first for first, own in pairs if own.value() == b"t"])

    def _empty_cursors(self, firsts: list[First]) -> Rounds:
        if firsts:
            yield WAIT
        batch = [own for first in firsts for own in self.fetch(first.check)]
        if batch:
            yield pinned(batch)


def pinned(statements: list[Own]) -> list[Own]:
    if not statements:
        return []
    pin = Own(check_sql.PIN_SETTINGS, awaited=False)
    return [pin, *statements, Own(check_sql.RESTORE_SETTINGS, awaited=False)]


def check_failed(check: Check, fault: str, advice: str) -> Refused:
    happened = f'This transaction failed the check "{check.name}": {fault}.'
    return Refused(Refusal(Rule.CHECK_FAILED, happened, advice))


def blame_check(work: Work, check: Check, error: Error) -> None:
    """For an error in its query, unless that is one which a retry may not meet."""
    if not error.sqlstate.startswith(_TRANSIENT_CLASSES):
        cause = work.dialect.decode(error.message)
        raise check_failed(check, f"it could not be run ({cause})", CANNOT_RUN)


def _came_late(check: Check) -> Refused:
    fault = "a read changed its table before its first value could be taken"
    return check_failed(check, fault, "Make that change by a write or a function call instead.")
