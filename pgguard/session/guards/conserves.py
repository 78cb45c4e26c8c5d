"""The `conserves` check, which adds up the journal's rows and reads no table."""

from typing import Final

from pgguard.evidence.model import Evidence, TableEffect
from pgguard.policy.file.model import Check
from pgguard.schema import calls
from pgguard.session.guards.checks import RESEND
from pgguard.session.guards.first_values import CANNOT_RUN, check_failed
from pgguard.session.guards.work import Work
from pgguard.session.state.internal import Exchange, InternalQuery

_NO_DDL: Final = "Change those rows in a transaction with no DDL or TRUNCATE on them."


def judge(work: Work, evidence: Evidence) -> Exchange:
    asked: list[tuple[Check, list[TableEffect], InternalQuery]] = []
    for check in work.profile.checks:
        if check.conserves and evidence.written_among(check.tables):
            tables = evidence.tables_among(check.tables)
            oids = b"{%b}" % b",".join([b"%d" % each.oid for each in tables if each.is_exact()])
            column = work.dialect.encode(check.conserves)
            asked.append((check, tables, InternalQuery(calls.SUM_CHANGE, (oids, column))))
    if asked:
        yield [own for _, _, own in asked]
    for check, tables, own in asked:
        work.attempt.note_check(check.name, False)
        _require_recorded(check, tables, evidence)
        holds, change, problem, subject = [work.dialect.decode(value) for value in own.row(4)]
        if problem:
            cause = calls.SUM_PROBLEMS[problem].format(subject=subject)
            raise check_failed(check, f"it cannot add up {check.conserves}, as {cause}", CANNOT_RUN)
        if holds != "t":
            fault = f"the sum of {check.conserves} changed by {change[:80]}"
            raise check_failed(check, fault, RESEND)
        work.attempt.note_check(check.name, True)


def _require_recorded(check: Check, tables: list[TableEffect], evidence: Evidence) -> None:
    cannot = f"it cannot add up {check.conserves}, as"
    if evidence.has_unknown_drop:
        raise check_failed(check, f"{cannot} a relation was dropped", _NO_DDL)
    for table in tables:
        is_reshaped = table.emptied or table.is_redefined or table.is_new
        if not table.is_exact() and (table.is_watched or is_reshaped):
            raise check_failed(
                check, f"{cannot} not every change to {table.name} was recorded", _NO_DDL
            )
        if not table.is_exact():
            raise check_failed(check, f"{cannot} {table.name} is not watched", CANNOT_RUN)
