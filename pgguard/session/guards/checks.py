"""The profile's checks, each judged at the commit of a transaction that changed its tables."""

from typing import Final

from pgguard.evidence.model import Evidence
from pgguard.policy.file.model import Check
from pgguard.session.guards import check_sql, stopping
from pgguard.session.guards.check_sql import MAX_ROWS, Values, read_values
from pgguard.session.guards.first_values import (
    CANNOT_RUN,
    FirstValues,
    blame_check,
    check_failed,
    pinned,
)
from pgguard.session.guards.work import Refused, Work
from pgguard.session.state.internal import Exchange, InternalQuery
from pgguard.wire.errors import Error

_MAX_VALUE_SHOWN: Final = 80
_MAX_VALUES_COMPARED: Final = 5000
_TRUE: Final[Values] = [["t"]]
RESEND: Final = (
    "Send every statement of the change together in one transaction, so that the check holds at "
    "its end; if your tool commits each call, send them in one call."
)
_DOES_NOT_HOLD: Final = "its condition does not hold after these changes"


class Checks:
    """Made for one commit."""

    def __init__(self, work: Work, firsts: FirstValues) -> None:
        self.work = work
        self._firsts = firsts
        self._changed: dict[str, list[str]] = {}  # by check: those of its tables that were written
        self._comparing: tuple[InternalQuery, Refused] | None = None
        self._left_to_server: list[tuple[Check, InternalQuery | None]] = []

    def judge(self, evidence: Evidence, commit_follows: bool) -> Exchange:
        firsts = self._firsts
        firsts.learn()
        checks = [check for check in self.work.profile.checks if not check.conserves]
        self._changed = {check.name: evidence.written_among(check.tables) for check in checks}
        applying = [check for check in checks if self._changed[check.name]]
        # From here to the commit, so that two transactions cannot each pass and together fail.
        turns = sorted([check.name for check in applying if check.after])
        encode = self.work.dialect.encode
        batch = [
            InternalQuery(check_sql.TAKE_TURN, (encode(name),), awaited=False) for name in turns
        ]
        if commit_follows and self._server_can_judge(applying):
            batch += self._leave_to_server(applying)
            if batch:
                yield pinned(batch)
            return
        lasts: dict[str, InternalQuery] = {}
        for check in applying:
            if self._missed(check):
                break
            batch += firsts.fetch(check)
            if check.after or check.unchanged:
                lasts[check.name] = firsts.ask(check, InternalQuery(firsts.sql_of(check).value))
                batch.append(lasts[check.name])
        if batch:
            yield pinned(batch)
        for check in applying:
            self.work.attempt.note_check(check.name, False)
            yield from self._judge(check, lasts.get(check.name))
            self.work.attempt.note_check(check.name, True)

    def explain_error(self, own: InternalQuery, error: Error) -> None:
        # A type that has no equality, such as json, is equal only when its text is.
        if self._comparing is not None and self._comparing[0] is own:
            if error.sqlstate.startswith(("42", "0A", "22")):
                raise self._comparing[1]
        self.take_back_passes()
        for check, stop in self._left_to_server:
            if stop is own:
                if stopping.is_stop(error):
                    raise check_failed(check, _DOES_NOT_HOLD, RESEND)
                blame_check(self.work, check, error)

    def _server_can_judge(self, checks: list[Check]) -> bool:
        """Then the commit follows with no wait, and a turn is not held for a round trip.

        A timeout could not stop the wait for a turn with a COMMIT queued behind it.
        """
        if self.work.rules.times_statements:
            return False
        return not any(check.before or check.unchanged or self._missed(check) for check in checks)

    def _leave_to_server(self, checks: list[Check]) -> list[InternalQuery]:
        """The receipt is sealed behind these, so each is noted as passed until it fails."""
        firsts = self._firsts
        for check in checks:
            stop = None
            if check.after:
                stop = InternalQuery(firsts.sql_of(check).stop_unless_true, awaited=False)
            self._left_to_server.append((check, stop))
            self.work.attempt.note_check(check.name, True)
        return [stop for _, stop in self._left_to_server if stop is not None]

    def take_back_passes(self) -> None:
        is_reached = True
        for check, stop in self._left_to_server:
            if is_reached and stop is not None and stop.failed:
                self.work.attempt.note_check(check.name, False)
                is_reached = False
            elif not is_reached or (stop is not None and stop.due):
                self.work.attempt.forget_check(check.name)
                is_reached = False

    def _missed(self, check: Check) -> list[str]:
        """The tables that `together` wants changed too."""
        changed = self._changed[check.name]
        return [table for table in check.tables if table not in changed] if check.together else []

    def _judge(self, check: Check, last: InternalQuery | None) -> Exchange:
        firsts = self._firsts
        if missing := self._missed(check):
            changed = self._changed[check.name]
            fault = f"it changed {', '.join(changed)} but not {', '.join(missing)}"
            raise check_failed(check, fault, RESEND)
        if check.before and _within_limit(check, firsts.value(check)) != _TRUE:
            advice = "Do not retry until that condition holds; report it."
            raise check_failed(check, "its condition did not hold before the first write", advice)
        if last is None:
            return
        values = read_values([row[0] or b"" for row in last.table(1)], self.work.dialect.codec)
        if check.unchanged:
            first = _within_limit(check, firsts.value(check))
            yield from self._compare(check, first, _within_limit(check, values))
        elif _within_limit(check, values) != _TRUE:
            raise check_failed(check, _DOES_NOT_HOLD, RESEND)

    def _compare(self, check: Check, first: Values, last: Values) -> Exchange:
        """Where the text differs, the type decides: 500 is 500.00, and '1.1' is not '1.10'."""
        if first == last:
            return
        changed = check_failed(
            check, f"its value went from {_show(first)} to {_show(last)}", RESEND
        )
        if [len(row) for row in first] != [len(row) for row in last]:
            raise changed
        columns: list[int] = []
        values: list[bytes | None] = []
        for before, after in zip(first, last, strict=True):
            for column, (old, new) in enumerate(zip(before, after, strict=True)):
                if old != new:
                    if old is None or new is None or len(columns) == _MAX_VALUES_COMPARED:
                        raise changed
                    columns.append(column)
                    values += [self.work.dialect.encode(old), self.work.dialect.encode(new)]
        equal = InternalQuery(self._firsts.sql_of(check).are_equal(columns), tuple(values))
        self._comparing = (equal, changed)
        yield pinned([equal])
        if equal.value() != b"t":
            raise changed


def _within_limit(check: Check, values: Values) -> Values:
    if len(values) > MAX_ROWS:
        raise check_failed(check, f"it returns more than {MAX_ROWS} rows", CANNOT_RUN)
    return values


def _show(values: Values) -> str:
    rows = [", ".join(["NULL" if value is None else value for value in row]) for row in values]
    return "; ".join(rows)[:_MAX_VALUE_SHOWN] or "nothing"
