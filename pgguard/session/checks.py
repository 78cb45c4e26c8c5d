"""Checks and max_rows_changed, judged on the server's own evidence."""

import re
from collections.abc import Generator
from typing import Final

from pgguard.ledger import survey
from pgguard.ledger.survey import Baseline, Change, Row
from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.policy.file.model import Check
from pgguard.session.failures import refuse
from pgguard.session.state import Aborted, State, Steps
from pgguard.session.truth import count_of
from pgguard.session.upstream import ask, drain, send_own, settle

MAX_CHECK_ROWS: Final = 1000
_STRONG_ISOLATION: Final = (b"repeatable read", b"serializable")
_TRANSIENT_CLASSES: Final = ("40", "53", "55", "57")
_TRAILING_ZEROS: Final = re.compile(rb"(-?\d+)(?:\.0*|(\.\d*[1-9])0*)")
_MAX_VALUE_SHOWN: Final = 80
_RESEND: Final = (
    "Send every statement of the change together in one transaction, so that the check holds at "
    "its end; if your tool commits each call, send them in one call."
)


def pin_isolation(s: State) -> Steps:
    """At READ COMMITTED, another session's commit could hide or fake a change."""
    level = yield from ask(s, b"SHOW transaction_isolation")
    if level.value() not in _STRONG_ISOLATION:
        send_own(s, b"SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")


def take_baseline(s: State) -> Steps:
    tables = sorted({table for check in s.rules.checks for table in check.tables})
    counts = send_own(s, survey.BASELINE)
    watched = send_own(s, survey.WATCHED, (survey.watched_parameter(tables),)) if tables else None
    yield from settle(s)
    evidence = s.evidence()
    evidence.baseline = Baseline(counts.value(), tables, [] if watched is None else watched.rows)
    evidence.surveyed = True


def take_survey(s: State) -> Generator[None, None, list[Change]]:
    """What the transaction has changed so far."""
    locked = yield from ask(s, survey.LOCKED)
    evidence = s.evidence()
    changes = dict(evidence.carried)
    if evidence.baseline is not None:
        for oid, change in evidence.baseline.changes(locked.rows, s.codec).items():
            changes[oid] = changes[oid].plus(change) if oid in changes else change
    evidence.changes = changes
    return list(changes.values())


def take_first_values(s: State) -> Steps:
    """Which checks will apply is known only at COMMIT, so all are evaluated before any write."""
    values: dict[str, list[Row]] = {}
    s.evidence().first_values = values
    checks = [check for check in s.rules.checks if check.before or check.unchanged]
    changes: list[Change] = []
    if checks and (s.attempt.has_read or s.queue.head is not None):
        changes = yield from take_survey(s)  # a plain read can write, through a view
    for check in checks:
        if not _changed_tables(check, changes):
            values[check.name] = yield from _evaluate(s, check, check.before or check.unchanged)


def verify(s: State) -> Generator[None, None, bool]:
    """Refuse the commit unless every check and cap holds. True if any table was changed."""
    if s.evidence().baseline is None:
        yield from take_baseline(s)
    send_own(s, b"SET CONSTRAINTS ALL IMMEDIATE", (), True)
    conditions = send_own(s, survey.CONDITIONS)
    changes = yield from take_survey(s)
    attempt = s.attempt
    if changes:
        attempt.writing = True
    if attempt.writing:
        attempt.changed_rows = {change.name: change.rows for change in changes}
    refusal = _judge_conditions(s, conditions.rows[0]) or _judge_cap(s, changes)
    if refusal is not None:
        yield from refuse(s, refusal, None)
    results: dict[str, bool] = {}
    attempt.checks = results
    for check in s.rules.checks:
        changed = _changed_tables(check, changes)
        if changed:
            results[check.name] = False
            fault = yield from _find_fault(s, check, changed)
            if fault:
                yield from refuse(s, _check_failed(check, fault, _RESEND), None)
            results[check.name] = True
    return bool(changes)


def _judge_conditions(s: State, conditions: Row) -> Refusal | None:
    counting, isolation = conditions
    if counting != b"on":
        cause = "track_counts is off"
    elif s.rules.repeatable and isolation not in _STRONG_ISOLATION:
        cause = "its isolation level was lowered"
    else:
        return None
    return Refusal(
        Rule.CHECK_FAILED,
        f"What this transaction changed cannot be verified, because {cause}.",
        "If you changed that setting, leave it alone and send the unit again; "
        "otherwise stop and tell an operator.",
    )


def _judge_cap(s: State, changes: list[Change]) -> Refusal | None:
    cap = s.rules.max_rows_changed
    total = sum([change.rows for change in changes])
    emptied = [change.name for change in changes if change.emptied]
    if cap < 0 or (total <= cap and not emptied):
        return None
    if emptied:
        happened = f"truncated or rewrote {emptied[0]}"
    else:
        largest = sorted(changes, key=lambda change: -change.rows)[:3]
        tables = ", ".join([f"{change.rows} in {change.name}" for change in largest])
        happened = f"changed {count_of(total, 'row')}, triggers and cascades included ({tables})"
    return Refusal(
        Rule.TOO_MANY_ROWS,
        f"This transaction {happened}, and may change at most {count_of(cap, 'row')}.",
        "Check the WHERE clause and what cascades from it. If so large a change is really "
        "meant, stop and ask an operator.",
    )


def _changed_tables(check: Check, changes: list[Change]) -> list[str]:
    return [table for table in check.tables if any(table in each.watched_as for each in changes)]


def _find_fault(s: State, check: Check, changed: list[str]) -> Generator[None, None, str]:
    if check.together:
        missing = [table for table in check.tables if table not in changed]
        return f"it changed {', '.join(changed)} but not {', '.join(missing)}" if missing else ""
    if check.after:
        value = yield from _evaluate(s, check, check.after)
        return "" if _is_true(value) else "its condition does not hold after these changes"
    first = (s.evidence().first_values or {}).get(check.name)
    if first is None:
        return "a read changed its table before its first value could be taken"
    if check.before:
        return "" if _is_true(first) else "its condition did not hold before the first write"
    last = yield from _evaluate(s, check, check.unchanged)
    if _comparable(first) == _comparable(last):
        return ""
    return f"its value went from {_show(s, first)} to {_show(s, last)}"


def _evaluate(s: State, check: Check, sql: str | None) -> Generator[None, None, list[Row]]:
    query = f"SELECT * FROM ({sql}\n) pgguard_check LIMIT {MAX_CHECK_ROWS + 1}"
    stop = "Stop, and tell an operator that this check cannot be run."
    try:
        encoded = query.encode(s.codec)
    except UnicodeEncodeError:
        yield from refuse(s, _check_failed(check, "client_encoding cannot spell it", stop), None)
        raise Aborted from None
    send_own(s, survey.PIN_SEARCH_PATH)
    own = send_own(s, encoded)
    send_own(s, survey.RESTORE_SEARCH_PATH)
    yield from drain(s)
    failure = s.failure
    if failure is not None:
        error = failure.error
        if own.failed and error is not None and not error.sqlstate.startswith(_TRANSIENT_CLASSES):
            cause = error.message.decode(s.codec, "replace")
            failure.refusal = _check_failed(check, f"it could not be run ({cause})", stop)
        raise Aborted
    if len(own.rows) > MAX_CHECK_ROWS:
        too_long = f"it returns more than {MAX_CHECK_ROWS} rows"
        yield from refuse(s, _check_failed(check, too_long, stop), None)
    return own.rows


def _is_true(rows: list[Row]) -> bool:
    return rows == [[b"t"]]


def _comparable(rows: list[Row]) -> list[Row]:
    """A numeric's scale is not part of its value: 500 and 500.00 are the same."""
    return [[_without_scale(value) for value in row] for row in rows]


def _without_scale(value: bytes | None) -> bytes | None:
    match = None if value is None else _TRAILING_ZEROS.fullmatch(value)
    return value if match is None else match[1] + (match[2] or b"")


def _show(s: State, rows: list[Row]) -> str:
    text = b"; ".join([b", ".join([b"NULL" if v is None else v for v in row]) for row in rows])
    return text.decode(s.codec, "replace")[:_MAX_VALUE_SHOWN] or "nothing"


def _check_failed(check: Check, fault: str, advice: str) -> Refusal:
    if check.before and advice is _RESEND:
        advice = "Do not retry until that condition holds; report it."
    return Refusal(
        Rule.CHECK_FAILED, f'This transaction failed the check "{check.name}": {fault}.', advice
    )
