"""Which tables have the journal's trigger, and the statements that add and remove it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, Final

from psycopg import Connection, DatabaseError, errors, sql

from pgguard.schema import admin, readers

LOCK_TIMEOUT: Final = 2.0
TRIGGER: Final = "pgguard_journal"

# Every table that holds rows itself, with its own name and those of its ancestors.
TABLES: Final = """
    SELECT c.oid, c.oid::regclass::text, t.present, t.working,
        EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary),
        ARRAY(
            SELECT quote_ident(tgname) FROM pg_trigger
            WHERE tgrelid = c.oid
                AND starts_with(tgfoid::regproc::text, 'pgguard.journal_record')
        ),
        ARRAY(
            WITH RECURSIVE lineage (oid) AS (
                SELECT c.oid
                UNION
                SELECT inhparent FROM lineage JOIN pg_inherits ON inhrelid = lineage.oid
            )
            SELECT ARRAY[nspname::text, relname::text]
            FROM lineage JOIN pg_class AS a USING (oid)
            JOIN pg_namespace AS s ON s.oid = a.relnamespace
        )
    FROM pg_class AS c JOIN pg_namespace AS n ON n.oid = c.relnamespace,
        pgguard.journal_trigger(c.oid) AS t
    WHERE c.relkind = 'r' AND n.nspname !~ '^pg_'
        AND n.nspname NOT IN ('information_schema', 'pgguard')
    ORDER BY n.nspname, c.relname
"""
# The recorder that fits each table as it is today, and whether its trigger calls that.
RECORDERS: Final = """
    SELECT relation, recorder,
        EXISTS (SELECT FROM pg_trigger WHERE tgrelid = relation AND tgfoid = to_regproc(recorder))
    FROM unnest(%s::oid[]) AS relation,
        concat('pgguard.', pgguard.journal_shape_name(pgguard.journal_shape(relation))) AS recorder
"""
CONTENTS: Final = """
    SELECT pg_total_relation_size('pgguard.journal_rows')
        + pg_total_relation_size('pgguard.journal_transactions')
"""


class State(StrEnum):
    WATCHED = "watched"
    UNWATCHED = "unwatched"
    BROKEN = "broken"  # its trigger is disabled, altered, or made for another primary key


@dataclass(frozen=True)
class Table:
    oid: int
    name: str  # qualified, and quoted for SQL
    state: State
    has_key: bool
    triggers: list[str]
    lineage: list[list[str]]  # schema and name, of itself and of each ancestor
    recorder: str = ""  # the function that fits its columns; only `status` gives it
    outdated: bool = False  # its trigger calls another, which keeps more than it need

    def to_watch(self) -> list[str]:
        if self.state is State.WATCHED and not self.outdated:
            return []
        literal = sql.Literal(self.name).as_string().strip()
        return [
            f"SELECT pgguard.journal_make_recorder({literal})",
            *self.to_unwatch(),
            f"CREATE TRIGGER {TRIGGER} AFTER INSERT OR UPDATE OR DELETE ON {self.name} FOR EACH ROW"
            " WHEN (pg_catalog.current_setting('pgguard.journal', true) IS NOT NULL)"
            f" EXECUTE FUNCTION {self.recorder}()",
            # So that session_replication_role does not silence it.
            f"ALTER TABLE ONLY {self.name} ENABLE ALWAYS TRIGGER {TRIGGER}",
        ]

    def to_unwatch(self) -> list[str]:
        return [f"DROP TRIGGER IF EXISTS {trigger} ON {self.name}" for trigger in self.triggers]


def list_tables(connection: Connection[Any]) -> list[Table]:
    """Inside a transaction whose search_path is pg_catalog."""
    connection.execute("SET LOCAL quote_all_identifiers = off; SET LOCAL jit = off")
    return [
        Table(oid, name, _state(present, working), *rest)
        for oid, name, present, working, *rest in connection.execute(TABLES)
    ]


def _state(present: bool, working: bool) -> State:
    return State.WATCHED if working else State.BROKEN if present else State.UNWATCHED


def status(connection: Connection[Any]) -> tuple[list[Table], int]:
    """Every table, and the bytes that the journal takes."""
    with admin.transaction(connection):
        admin.require_current(connection)
        [(size,)] = connection.execute(CONTENTS)
        tables = {table.oid: table for table in list_tables(connection)}
        fitted = [
            replace(tables[oid], recorder=recorder, outdated=not is_called)
            for oid, recorder, is_called in connection.execute(RECORDERS, [list(tables)])
        ]
    return fitted, size


def renew(connection: Connection[Any]) -> Iterator[str]:
    """Move working triggers to the recorders that fit. Gives a notice for each table it leaves."""
    for table in status(connection)[0]:
        if table.state is State.BROKEN:
            yield f"{table.name} counts as unwatched until `pgguard journal watch` mends it."
        elif table.state is State.WATCHED and table.outdated:
            if problem := change(connection, table.to_watch()):
                yield (
                    f"{table.name} records more than the columns that change, until"
                    f" `pgguard journal watch` renews its trigger: {problem}."
                )


def exposures(connection: Connection[Any], tables: Iterable[Table]) -> dict[int, str]:
    """By oid, why a table must not be watched yet."""
    with admin.transaction(connection):
        exposed = readers.exposed(connection, [table.oid for table in tables])
    return {
        oid: f'the role "{role}" can read the journal but not all of this table; run'
        " `pgguard ledger install` again first"
        for oid, role in exposed.items()
    }


def change(
    connection: Connection[Any], statements: Iterable[str], lock_timeout: float = LOCK_TIMEOUT
) -> str | None:
    """Run one table's statements in a transaction of their own. Returns what stopped them.

    Writers queue behind a statement that waits for its lock, so it does not wait long.
    """
    try:
        with admin.transaction(connection):
            milliseconds = str(max(1, round(lock_timeout * 1000)))
            connection.execute("SELECT set_config('lock_timeout', %s, true)", [milliseconds])
            for statement in statements:
                connection.execute(statement)
    except errors.LockNotAvailable:
        return "another transaction is using it; run this again"
    except DatabaseError as error:  # an extension or an event trigger can refuse with any error
        if connection.broken or error.sqlstate is None:
            raise
        if isinstance(error, errors.InsufficientPrivilege) and not error.diag.context:
            return f"only its owner can do that ({error.diag.message_primary})"
        return error.diag.message_primary or error.sqlstate
    return None
