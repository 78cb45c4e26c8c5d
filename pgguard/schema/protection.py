"""The triggers, row security and replica identity of each table in the ledger's schema."""

from typing import Any, Final

from psycopg import Connection

from pgguard.schema.readers import Access

TABLES: Final = """
    SELECT c.oid::regclass::text, relrowsecurity,
        relreplident IN ('f', 'i') OR relreplident = 'd'
            AND EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary),
        (SELECT coalesce(json_object_agg(tgname, tgenabled), '{}') FROM pg_trigger
            WHERE tgrelid = c.oid)
    FROM pg_class AS c WHERE relnamespace = to_regnamespace('pgguard') AND relkind = 'r'
    ORDER BY relname
"""
# Only a replication worker has no query. A client can set session_replication_role too.
REPLICATED: Final = "WHEN (current_query() IS NULL AND pg_trigger_depth() = 0)"

# The tables that keep the application's values. pgguard.refuse_exposure() has a case for each.
KEEPS_VALUES: Final = {
    "pgguard.journal_rows",
    "pgguard.journal_transactions",
    "pgguard.approval_requests",
}


def tables(connection: Connection[Any]) -> set[str]:
    return {name for name, *_ in connection.execute(TABLES)}


def pending(connection: Connection[Any], access: Access) -> dict[str, list[str]]:
    """The statements that each table lacks. They lock it, so a table that is right gets none."""
    changes = {}
    for table, secured, identified, enabled in connection.execute(TABLES).fetchall():
        statements = []
        for name, mode, events, condition in _triggers(table, access):
            if enabled.get(name) != mode[0]:
                statements += [
                    f"CREATE OR REPLACE TRIGGER {name} BEFORE {events}"
                    f" {condition} EXECUTE FUNCTION pgguard.{name}()",
                    f"ALTER TABLE {table} ENABLE {mode} TRIGGER {name}",
                ]
        if not identified:  # or a publication would forbid updates and pruning
            statements.append(f"ALTER TABLE {table} REPLICA IDENTITY FULL")
        if secured != access.row_security:
            switch = "ENABLE" if access.row_security else "DISABLE"
            statements.append(f"ALTER TABLE {table} {switch} ROW LEVEL SECURITY")
        if statements:
            changes[table] = statements
    return changes


def _triggers(table: str, access: Access) -> list[tuple[str, str, str, str]]:
    """Each one's name, which is its function's too, its mode, its events and its condition."""
    writes = "INSERT OR UPDATE OR DELETE"
    merged = writes if table == "pgguard.ledger_version" else "INSERT"
    triggers = [
        ("refuse_write", "ALWAYS", f"{writes} OR TRUNCATE ON {table}", ""),
        ("merge_replicated", "REPLICA", f"{merged} ON {table} FOR EACH ROW", REPLICATED),
    ]
    if table in KEEPS_VALUES and (access.grantees or not access.row_security):
        triggers.append(("refuse_exposure", "ALWAYS", f"INSERT ON {table} FOR EACH ROW", ""))
    return triggers
