"""Finds work in the journal. Every function takes a connection in autocommit."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import Any, Final

import psycopg
from psycopg import errors

from pgguard.schema import admin
from pgguard.undo.model import Connection, Counts, UndoError, Work

MAX_WORK: Final = 10_000


def recent(
    connection: Connection,
    *,
    role: str | None = None,
    table: str | None = None,
    older_than: str | None = None,
    receipt: str | None = None,
    start: datetime | timedelta | None = None,
    end: datetime | timedelta | None = None,
    limit: int = 50,
) -> list[Work]:
    """A page of work, newest first. `older_than` is the `id` at which the page before ended."""
    with transaction(connection):
        most = max(0, min(limit, MAX_WORK))
        if older_than is None and end is not None:
            query = "SELECT pgguard.journal_first_after(%s)"
            [(older_than,)] = connection.execute(query, [moment(connection, end)])
        return search(
            connection,
            name=receipt,
            role=role,
            start=moment(connection, start),
            table=table,
            older_than=older_than,
            most=most,
        )


def find(connection: Connection, name: str, role: str | None = None) -> Work:
    """The work with a receipt id, or an `id`."""
    with transaction(connection):
        found = search(connection, name=name, role=role, most=10)
    if not found:
        raise UndoError(
            "unknown",
            f"the journal of database {connection.info.dbname} has no receipt {name}. It holds"
            " only work that committed under `journal = true`, until that is pruned",
        )
    if len(found) > 1:
        choices = ", ".join(f"{work.id} (by {work.role})" for work in found)
        raise UndoError("ambiguous", f"several transactions claim {name}. Name one of: {choices}")
    return found[0]


def since(connection: Connection, role: str, start: datetime | timedelta) -> list[Work]:
    """All that a role did from a time on, or from so long ago, but for its undos."""
    with transaction(connection):
        if isinstance(start, timedelta):
            [(start,)] = connection.execute("SELECT now() - %s", [start])
        assert isinstance(start, datetime)
        found = search(connection, role=role, start=start, most=MAX_WORK + 1)
        [(horizon, exists)] = connection.execute(
            "SELECT pgguard.journal_horizon(%(role)s),"
            " EXISTS (SELECT FROM pg_roles WHERE rolname = %(role)s::text)",
            {"role": role},
        )
    if horizon is not None and horizon >= start:
        raise UndoError(
            "not_undoable", f"the work of {role} up to {horizon} has been pruned from the journal"
        )
    if len(found) > MAX_WORK:
        raise UndoError(
            "too_much",
            f"that is more than {MAX_WORK:,} transactions. Undo those since a later time first",
        )
    if not found and not exists:
        raise UndoError("unknown", f"there is no role {role}, and no work of its since then")
    return [work for work in found if work.undoes is None]


def moment(connection: Connection, time: datetime | timedelta | None) -> datetime | None:
    """A duration is a time so long ago, by the server's clock."""
    if isinstance(time, timedelta):
        [(time,)] = connection.execute("SELECT now() - %s", [time])
    assert not isinstance(time, timedelta)
    return time


def search(
    connection: Connection,
    *,
    most: int,
    name: str | None = None,
    role: str | None = None,
    start: datetime | None = None,
    table: str | None = None,
    older_than: str | None = None,
) -> list[Work]:
    found = connection.execute(
        "SELECT * FROM pgguard.journal_find(%s, %s, %s, %s, %s, %s)",
        [name, role, start, table, older_than, most],
    )
    return [
        Work(holder, receipt_id, login, at, xid, _counts(tables), *rest)
        for holder, receipt_id, login, at, xid, tables, *rest in found
    ]


def _counts(tables: dict[str, Any]) -> list[Counts]:
    counts = [Counts(each["name"], *each["net"]) for each in tables.values() if any(each["net"])]
    return sorted(counts, key=lambda each: each.table)


@contextmanager
def transaction(connection: Connection) -> Iterator[None]:
    """A transaction on a current ledger, whose every failure is an UndoError."""
    committing = False
    try:
        with admin.transaction(connection):
            admin.require_current(connection)
            yield
            committing = True
    except admin.LedgerError as error:
        raise UndoError("failed", str(error)) from error
    except errors.InsufficientPrivilege as error:
        raise UndoError("privilege", message_of(error)) from error
    except (errors.LockNotAvailable, errors.DeadlockDetected) as error:
        where = f", {error.diag.context.splitlines()[0]}" if error.diag.context else ""
        raise UndoError("busy", f"another transaction holds a lock{where}. Try again") from error
    except psycopg.Error as error:
        if committing and connection.broken:
            raise UndoError(
                "outcome_unknown", "the connection broke during COMMIT. It is safe to try again"
            ) from error
        raise UndoError("failed", message_of(error)) from error


def message_of(error: psycopg.Error) -> str:
    parts = [error.diag.message_primary or str(error).strip(), error.diag.message_detail]
    return ". ".join(part for part in parts if part)
