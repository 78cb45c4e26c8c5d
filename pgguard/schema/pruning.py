"""Removes old rows from the journal."""

from datetime import UTC, datetime
from typing import Any, Final

from psycopg import Connection

from pgguard.schema import admin

MARK: Final = """
    WITH marked AS (
        UPDATE pgguard.journal_transactions SET pruned = true WHERE holder = ANY (ARRAY(
            SELECT holder FROM pgguard.journal_transactions
            WHERE recorded_at >= %(start)s AND recorded_at < %(cutoff)s AND NOT pruned
            ORDER BY recorded_at LIMIT %(batch)s FOR UPDATE SKIP LOCKED
        )) RETURNING recorded_at
    )
    SELECT count(*), max(recorded_at) FROM marked
"""
# Rows go once their record is marked, or if they have none. The holder is as in pgguard.holder().
DELETE: Final = b"""
    DELETE FROM pgguard.journal_rows WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM pgguard.journal_rows AS r
        WHERE began < %(cutoff)s AND (
            SELECT pruned FROM pgguard.journal_transactions
            WHERE holder = r.xid::text || '@' || extract(epoch FROM r.began)::text
        ) IS NOT FALSE
        ORDER BY began LIMIT %(batch)s FOR UPDATE SKIP LOCKED
    ))
"""
# Likewise the copies of destroyed data, a chunk of rows at a time, and then their steps.
_PRUNED: Final = b"""
    FROM pgguard.kept_steps AS s WHERE began < %(cutoff)s
        AND (SELECT pruned FROM pgguard.journal_transactions WHERE holder = s.holder) IS NOT FALSE
"""
DELETE_COPIES: Final = (
    b"""DELETE FROM pgguard.kept_rows WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM pgguard.kept_rows WHERE holder IN (SELECT holder """
    + _PRUNED
    + b") LIMIT 100))",
    b"DELETE "
    + _PRUNED
    + b"AND NOT EXISTS (SELECT FROM pgguard.kept_rows WHERE holder = s.holder)",
)


def prune_rows(
    connection: Connection[Any], age: float, batch: int = admin.PRUNE_BATCH
) -> tuple[int, int]:
    """Drop the rows of work older than `age` seconds. Returns the transactions and the rows.

    Work is marked first, so whenever this is interrupted, no undo finds part of its rows.
    """
    cutoff = admin.begin_pruning(connection, age)
    limits: dict[str, object] = {"cutoff": cutoff, "batch": batch}
    transactions, start = 0, datetime.min.replace(tzinfo=UTC)
    while start:
        with admin.transaction(connection):
            [(marked, start)] = connection.execute(MARK, {**limits, "start": start})
        transactions += marked
    for statement in DELETE_COPIES:
        admin.repeat(connection, statement, limits)
    return transactions, admin.repeat(connection, DELETE, limits)
