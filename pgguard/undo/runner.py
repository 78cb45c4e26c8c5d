"""Runs an undo in one transaction, over a connection in autocommit.

The rows never leave the server: pgguard.undo(), in schema/functions/undo.sql, does the work.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Final

import psycopg
from psycopg.types.json import Jsonb

from pgguard.undo import choosing, history, outcome
from pgguard.undo.model import Connection, Options, Progress, Report, Result, State, UndoError, Work

# Writers queue behind an undo that waits for a table, so it does not wait long. A server that can
# tell stops the undo of a client that has gone.
SETTINGS: Final = """
    SET LOCAL lock_timeout = '5s'; SET LOCAL client_encoding = 'UTF8';
    SET LOCAL quote_all_identifiers = off; SET LOCAL client_connection_check_interval = '1s'
"""
CONFLICTS: Final = "PGG10"
PROGRESS: Final = "PGG11"
# Where the ledger's owner cannot act as a table's owner, we let it act as that role if we can, and
# else as ourselves. The tables that a cascade reaches may have triggers to switch off.
LEND: Final = """
    SELECT pgguard.undo_runner(role), pgguard.undo_lend(role) FROM (
        SELECT DISTINCT CASE
            WHEN pgguard.undo_can_become(current_user, relowner) THEN relowner ELSE me.oid
        END
        FROM pg_class AS c, pg_roles AS me, pg_namespace AS n, pg_get_userbyid(nspowner) AS ledger
        WHERE me.rolname = current_user AND nspname = 'pgguard'
            AND NOT pgguard.undo_can_become(ledger, relowner) AND (c.oid = ANY (%(tables)s::oid[])
                OR c.oid IN (
                    SELECT conrelid FROM pg_constraint WHERE confrelid = ANY (%(tables)s::oid[])
                ))
    ) AS roles (role)
    WHERE NOT pgguard.undo_can_become(
        (SELECT pg_get_userbyid(nspowner) FROM pg_namespace WHERE nspname = 'pgguard'), role)
"""


class _RollBack(Exception):
    pass


def plan(
    connection: Connection,
    work: Sequence[Work],
    keep: Sequence[str] = (),
    report: Report | None = None,
    **options: Any,
) -> Result:
    """What `apply` would do. It does it and rolls back, so it meets every conflict and lock."""
    return _run(connection, work, Options(keep, **options), report, commit=False)


def apply(
    connection: Connection,
    work: Sequence[Work],
    keep: Sequence[str] = (),
    report: Report | None = None,
    **options: Any,
) -> Result:
    """Undo all of the work that the `Options` choose, newest first, or change nothing.

    `report` is called while the connection is busy, and must not use it.
    """
    return _run(connection, work, Options(keep, **options), report, commit=True)


def _run(
    connection: Connection,
    wanted: Sequence[Work],
    options: Options,
    report: Report | None,
    commit: bool,
) -> Result:
    result = Result()
    try:
        with history.transaction(connection):
            connection.execute(SETTINGS)
            pending = _hold(connection, wanted, options, result)
            if not pending:
                return result
            choices = choosing.choose(connection, pending, options)
            with _lending(connection, pending), _reporting(connection, report):
                try:
                    [(answer,)] = connection.execute(
                        "SELECT pgguard.undo(%s, %s, %s, %s)",
                        [Jsonb(choices), options.skip_conflicts, list(options.despite), commit],
                    )
                except psycopg.Error as error:
                    if error.sqlstate != CONFLICTS:
                        raise
                    outcome.enter(result, json.loads(error.diag.message_detail or ""), pending)
                    result.state, result.left = State.CONFLICT, []
                    raise _RollBack from None
            outcome.enter(result, answer, pending)
            if "receipt" not in answer:
                raise _RollBack
            if not commit:
                result.state = State.READY
                raise _RollBack
        result.receipt = answer["receipt"]
        result.state = State.PARTLY_UNDONE if result.left else State.UNDONE
    except _RollBack:
        pass
    return result


def _hold(
    connection: Connection, wanted: Sequence[Work], options: Options, result: Result
) -> list[choosing.Held]:
    ids = [work.id for work in wanted]
    held = dict(connection.execute("SELECT * FROM pgguard.journal_hold(%s)", [ids]))
    for work in wanted:
        if work.id not in held:
            raise UndoError("unknown", f"{work.receipt_id} has been pruned from the journal")
    pending = []
    for name, tables in held.items():
        # It may have been undone or pruned since it was found.
        work = next(w for w in history.search(connection, name=name, most=10) if w.id == name)
        if work.undone_by:
            result.already_undone.append(work)
        elif options.until is not None and work.at > options.until:
            result.left += outcome.left_whole(work, "until")
        elif work.why_not:
            raise UndoError(
                "not_undoable",
                f"{work.receipt_id}, of {work.at.isoformat(' ')}, cannot be undone because"
                f" {work.why_not}",
            )
        else:
            pending.append(choosing.Held(work, tables))
    return pending


@contextmanager
def _lending(connection: Connection, pending: list[choosing.Held]) -> Iterator[None]:
    """After a failure, the rollback takes the loan back."""
    lent = connection.execute(LEND, {"tables": choosing.relations(pending)}).fetchall()
    yield
    for function, _ in lent:
        connection.execute(f"DROP FUNCTION {function}")
    # The tables' code could have left a cursor, to be run at commit with our privileges.
    connection.execute("CLOSE ALL")


@contextmanager
def _reporting(connection: Connection, report: Report | None) -> Iterator[None]:
    def hear(notice: psycopg.errors.Diagnostic) -> None:
        if report and notice.sqlstate == PROGRESS:
            report(Progress(*json.loads(notice.message_primary or "")))

    connection.add_notice_handler(hear)
    try:
        yield
    finally:
        connection.remove_notice_handler(hear)
