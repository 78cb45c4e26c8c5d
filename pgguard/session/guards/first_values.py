"""Keeps what `before` and `unchanged` checks would have given ahead of the first write.

Nothing is read, locked or even planned for them unless the check turns out to apply: see
`check_sql`.
"""

import json
from typing import Final

from pgguard.evidence import answers, probes
from pgguard.evidence.answers import Families
from pgguard.evidence.definitions import add_families
from pgguard.evidence.model import Evidence
from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.policy.file.model import Check
from pgguard.session.guards import check_sql
from pgguard.session.guards.check_sql import CheckSql, Values, read_xml
from pgguard.session.guards.counting import Counting, ask_account, read_account
from pgguard.session.guards.work import WAIT, Refused, Work
from pgguard.session.state.internal import Exchange, InternalQuery
from pgguard.sql.facts import Kind, Statement
from pgguard.wire.errors import Error

CANNOT_RUN: Final = "Stop, and tell an operator that this check cannot be run."
_TRANSIENT_CLASSES: Final = ("40", "53", "55", "57")


class First:
    """One check's first value: in its cursor, or already out of it, or taken at once."""

    def __init__(
        self,
        check: Check,
        sql: CheckSql,
        if_live: InternalQuery | None,
        scope: InternalQuery,
        changes: int,
    ) -> None:
        self.check = check
        self.sql = sql
        self.if_live = if_live
        self.scope = scope  # the role and custom settings, which row security may go by
        self.changes = changes  # of settings, until then
        self.fetched: InternalQuery | None = None

    def is_in_cursor(self) -> bool:
        is_live = self.if_live is not None and bool(self.if_live.value())
        return not is_live and (self.fetched is None or self.fetched.due > 0)


class FirstValues:
    def __init__(self, work: Work) -> None:
        self.work = work
        self._firsts: dict[str, First] | None = None
        self._asked: list[tuple[InternalQuery, Check]] = []
        # What plain reads had changed, through views, ahead of the first visible write.
        self._after_reads: tuple[InternalQuery, InternalQuery, Counting] | None = None

    def copy(self) -> "FirstValues":
        copy = FirstValues(self.work)
        copy._firsts, copy._asked, copy._after_reads = self._firsts, self._asked, self._after_reads
        return copy

    def before_write(self, statement: Statement, counting: Counting) -> Exchange:
        if self._firsts is None:
            self._firsts = {}
            batch = self._declare(self._firsts)
            if batch and self.work.follows_a_query():
                families = self.work.probe(probes.FAMILIES, awaited=False)
                account = ask_account(self.work, False)
                self._after_reads = (account, families, counting.copy())
                batch += [account, families]
            if batch:
                yield batch
        if statement.restructures:
            yield from self._empty_cursors(self._in_cursors())
        elif statement.tables and (statement.kind is Kind.DDL or statement.kind is Kind.ADMIN):
            yield from self._before_changing(sorted({table.name for table in statement.tables}))

    def before_close_all(self) -> Exchange:
        return self._empty_cursors(self._in_cursors())

    def explain_error(self, own: InternalQuery, error: Error) -> None:
        for asked, check in self._asked:
            if asked is own:
                blame_check(self.work, check, error)

    def sql_of(self, check: Check) -> CheckSql:
        number = [each is check for each in self.work.profile.checks].index(True)
        query = check.unchanged or check.before or check.after or ""
        try:
            return check_sql.check_sql(number, query, check.tables, self.work.dialect.codec)
        except UnicodeEncodeError:
            raise check_failed(check, "client_encoding cannot spell it", CANNOT_RUN) from None

    def ask(self, check: Check, own: InternalQuery) -> InternalQuery:
        """Makes an error of this statement the check's failure."""
        self._asked.append((own, check))
        return own

    def fetch(self, check: Check) -> list[InternalQuery]:
        """What must be answered, under `pinned`, before `value` can be asked."""
        first = (self._firsts or {}).get(check.name)
        if first is None or not first.is_in_cursor():
            return []
        first.fetched = self.ask(check, InternalQuery(first.sql.fetch))
        if first.changes == self.work.settings.changes:
            return [first.fetched]
        names = self._scope_names()
        enter = InternalQuery(check_sql.ENTER_SCOPE, (names, first.scope.value()))
        restore = InternalQuery(check_sql.RESTORE_SCOPE, (names,))
        return [
            InternalQuery(check_sql.SAVE_SCOPE, (names,)),
            self.ask(check, enter),
            first.fetched,
            restore,
        ]

    def value(self, check: Check) -> Values:
        first = (self._firsts or {}).get(check.name)
        read_first = self._changed_by_reads()
        if first is None or read_first.written_among(check.tables):
            self.sql_of(check)
            raise _came_late(check)
        codec = self.work.dialect.codec
        if first.if_live is not None and first.if_live.value():
            return read_xml(first.if_live.value(), codec)
        assert first.fetched is not None
        values, facts = first.fetched.row(2)
        is_live, was_replaced, reach = read_xml(facts, codec)[0]
        if any(str(each.oid) in (reach or "").split() for each in read_first.tables):
            raise _came_late(check)
        if is_live == "t":
            self.work.memory.learn_check(check.name, False)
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

    def _declare(self, firsts: dict[str, First]) -> list[InternalQuery]:
        cursors: list[InternalQuery] = []
        at_once: list[InternalQuery] = []
        checks = [check for check in self.work.profile.checks if check.before or check.unchanged]
        if not checks:
            return []
        scope = InternalQuery(check_sql.READ_SCOPE, (self._scope_names(),), awaited=False)
        for check in checks:
            try:
                sql = self.sql_of(check)
            except Refused:
                continue  # that is said if the check applies
            cursors.append(
                self.ask(check, InternalQuery(sql.declare, sql.declare_parameters, awaited=False))
            )
            if_live = None
            if check.name not in self.work.memory.snapshot_suffices:
                if_live = self.ask(
                    check, InternalQuery(sql.value_if_live, (sql.value,), awaited=False)
                )
                at_once.append(if_live)
            firsts[check.name] = First(check, sql, if_live, scope, self.work.settings.changes)
        return [scope, *cursors, *pinned(at_once)] if cursors else []

    def _scope_names(self) -> bytes:
        names = ["role", *self.work.settings.names]
        return self.work.dialect.encode(json.dumps(names, ensure_ascii=False))

    def _changed_by_reads(self) -> Evidence:
        if self._after_reads is None:
            return Evidence([], [])
        account, families, counting = self._after_reads
        evidence = read_account(self.work, account).evidence(counting.baseline(), [])
        add_families(evidence, answers.read(self.work.text_of(families) or "[]", Families), None)
        return evidence

    def learn(self) -> None:
        """Ask once all that was sent has been answered."""
        for first in (self._firsts or {}).values():
            if first.if_live is not None:
                self.work.memory.learn_check(first.check.name, not first.if_live.value())

    def _in_cursors(self) -> list[First]:
        return [first for first in (self._firsts or {}).values() if first.is_in_cursor()]

    def _before_changing(self, tables: list[str]) -> Exchange:
        """DDL can change what an old snapshot shows, so a value in its reach is taken now."""
        firsts = self._in_cursors()
        names = (self.work.dialect.encode(json.dumps(tables, ensure_ascii=False)),)
        reached = [InternalQuery(first.sql.reaches_any, names) for first in firsts]
        if reached:
            yield pinned(reached)
            pairs = zip(firsts, reached, strict=True)
            yield from self._empty_cursors([first for first, own in pairs if own.value() == b"t"])

    def _empty_cursors(self, firsts: list[First]) -> Exchange:
        if firsts:
            yield WAIT
        batch = [own for first in firsts for own in self.fetch(first.check)]
        if batch:
            yield pinned(batch)


def pinned(statements: list[InternalQuery]) -> list[InternalQuery]:
    if not statements:
        return []
    pin = InternalQuery(check_sql.PIN_SETTINGS, awaited=False)
    return [pin, *statements, InternalQuery(check_sql.RESTORE_SETTINGS, awaited=False)]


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
