"""Switches tables' own triggers off for an undo, which restores their effects from the journal."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final

from pgguard.undo.model import Connection, UndoError
from pgguard.undo.tables import query

# A cascade that finds no row still fires its table's statement triggers. Postgres 14 calls a
# partition's copy of a trigger internal.
TRIGGERS: Final = """
    SELECT tgrelid::regclass::text, quote_ident(tgname), tgenabled = 'A',
        pg_has_role(relowner, 'USAGE')
    FROM pg_trigger JOIN pg_class AS c ON c.oid = tgrelid
    WHERE tgenabled IN ('O', 'A')
        AND NOT starts_with(tgfoid::regproc::text, 'pgguard.journal_record')
        AND (NOT tgisinternal OR tgparentid <> 0 AND NOT EXISTS (
            SELECT FROM pg_constraint WHERE oid = tgconstraint AND contype <> 't'
        ))
        AND (tgrelid = ANY ($1::oid[]) OR tgtype & 1 = 0 AND tgtype & 24 <> 0 AND tgrelid IN (
            SELECT conrelid FROM pg_constraint WHERE confrelid = ANY ($1::oid[])
                AND (confdeltype NOT IN ('a', 'r') OR confupdtype NOT IN ('a', 'r'))
        ))
    ORDER BY tgrelid, tgname
"""


@contextmanager
def switched_off(connection: Connection, tables: list[int]) -> Iterator[list[str]]:
    """Gives their names. After a failure, the rollback switches them on again."""
    triggers = query(connection, TRIGGERS, tables).fetchall()
    for table, trigger, _, owned in triggers:
        if not owned:
            raise UndoError(
                "privilege",
                f"the trigger {trigger} on {table} must be off during the undo, and only the"
                " table's owner can disable it. Run this as the owner, or as a member of that role",
            )
    for table, trigger, _, _ in triggers:
        query(connection, f"ALTER TABLE ONLY {table} DISABLE TRIGGER {trigger}")
    yield [f"{trigger} on {table}" for table, trigger, _, _ in triggers]
    for table, trigger, always, _ in triggers:
        query(connection, f"ALTER TABLE ONLY {table} ENABLE {'ALWAYS ' * always}TRIGGER {trigger}")
