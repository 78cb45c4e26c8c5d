"""Which tables have the journal's trigger, and the patterns that say which should have it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, Final, NamedTuple

from psycopg import Connection, DatabaseError, errors, sql

from pgguard.policy.file.patterns import split
from pgguard.schema import admin, readers

LOCK_TIMEOUT: Final = 2.0
EVENT_TRIGGER: Final = "pgguard_journal"

# Every table, with its own name and those of its ancestors. Partitions come ahead of their parents.
TABLES: Final = """
    SELECT c.oid, c.oid::regclass::text, t.present, t.working,
        EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary),
        ARRAY(SELECT ARRAY[schema::text, name::text] FROM pgguard.journal_lineage(c.oid)),
        c.relkind = 'p', pgguard.journal_intent(c.oid),
        c.oid IN (SELECT oid FROM pgguard.journal_application_tables())
    FROM pg_class AS c JOIN pg_namespace AS n ON n.oid = c.relnamespace,
        pgguard.journal_trigger(c.oid) AS t
    WHERE c.relkind IN ('r', 'p') AND n.nspname !~ '^pg_'
        AND n.nspname NOT IN ('information_schema', 'pgguard')
    ORDER BY CASE c.relkind WHEN 'p' THEN (SELECT count(*) FROM pgguard.journal_lineage(c.oid)) END
        DESC NULLS FIRST, n.nspname, c.relname
"""
STEPS: Final = """
    SELECT oid, pgguard.journal_steps_to_watch(oid), pgguard.journal_steps_to_unwatch(oid)
    FROM pg_class WHERE oid = ANY (%s::oid[])
"""
MATCHING: Final = """
    SELECT DISTINCT relation FROM unnest(%s::oid[]) AS relation, pgguard.journal_lineage(relation)
    WHERE pgguard.journal_glob_matches(schema, %s) AND pgguard.journal_glob_matches(name, %s)
"""
PATTERNS: Final = """
    SELECT action, schema_glob || '.' || name_glob, nullif(stated_by, '')
    FROM pgguard.journal_list_patterns()
"""
HAS_EVENT_TRIGGER: Final = """
    SELECT FROM pg_event_trigger
    WHERE evtfoid = 'pgguard.journal_on_ddl'::regproc AND evtenabled <> 'D'
"""
DROP_EVENT_TRIGGER: Final = f"DROP EVENT TRIGGER IF EXISTS {EVENT_TRIGGER}"
CREATE_EVENT_TRIGGER: Final = (
    f"CREATE EVENT TRIGGER {EVENT_TRIGGER} ON ddl_command_end WHEN TAG IN ('CREATE TABLE',"
    " 'CREATE TABLE AS', 'SELECT INTO', 'CREATE SCHEMA', 'ALTER TABLE', 'CREATE TRIGGER')"
    " EXECUTE FUNCTION pgguard.journal_on_ddl()"
)
CONTENTS: Final = """
    SELECT pg_total_relation_size('pgguard.journal_rows')
        + pg_total_relation_size('pgguard.journal_transactions')
"""


class State(StrEnum):
    WATCHED = "watched"
    UNWATCHED = "unwatched"
    BROKEN = "broken"  # its trigger is disabled, altered, or made for another primary key
    IGNORED = "ignored"


class Action(StrEnum):
    WATCH = "watch"
    UNWATCH = "unwatch"
    IGNORE = "ignore"


class Pattern(NamedTuple):
    action: str
    pattern: str
    role: str | None  # who stored it, unless that was the ledger's owner or an approver


@dataclass(frozen=True)
class Table:
    oid: int
    name: str  # qualified, and quoted for SQL
    state: State
    has_key: bool
    lineage: list[list[str]]  # schema and name, of itself and of each ancestor
    is_partitioned: bool  # it holds no rows, and its trigger serves the partitions to come
    intent: str | None  # the Action that the stored patterns give it
    is_applications: bool  # and not an extension's
    # Only `status` gives these.
    watch_steps: Sequence[str] = ()
    unwatch_steps: Sequence[str] = ()

    def is_left_out(self) -> bool:
        is_unwanted = self.intent == Action.UNWATCH and self.state is State.UNWATCHED
        return is_unwanted or self.intent == Action.IGNORE

    def to_watch(self) -> list[str]:
        return [] if self.intent == Action.IGNORE else list(self.watch_steps)

    def to_unwatch(self) -> list[str]:
        return list(self.unwatch_steps)


def list_tables(connection: Connection[Any]) -> list[Table]:
    """Inside a transaction whose search_path is pg_catalog."""
    connection.execute("SET LOCAL quote_all_identifiers = off; SET LOCAL jit = off")
    return [
        Table(oid, name, _state(present, working, intent), key, lineage, is_parent, intent, is_own)
        for oid, name, present, working, key, lineage, is_parent, intent, is_own in (
            connection.execute(TABLES)
        )
    ]


def _state(present: bool, working: bool, intent: str | None) -> State:
    if present:
        return State.WATCHED if working else State.BROKEN
    return State.IGNORED if intent == Action.IGNORE else State.UNWATCHED


def status(connection: Connection[Any]) -> tuple[list[Table], int]:
    """Every table, and the bytes that the journal takes."""
    with admin.transaction(connection):
        admin.require_current(connection)
        [(size,)] = connection.execute(CONTENTS)
        tables = {table.oid: table for table in list_tables(connection)}
        steps = {oid: rest for oid, *rest in connection.execute(STEPS, [list(tables)])}
    return [
        replace(table, watch_steps=steps[oid][0], unwatch_steps=steps[oid][1])
        for oid, table in tables.items()
        if oid in steps
    ], size


def matching(connection: Connection[Any], tables: Iterable[Table], pattern: str) -> set[int]:
    """The oids of those that have such a name, or an ancestor that has."""
    with admin.transaction(connection):
        found = connection.execute(MATCHING, [[table.oid for table in tables], *split(pattern)])
        return {oid for (oid,) in found}


def to_store(action: Action, pattern: str) -> str:
    arguments = sql.SQL(", ").join([action.value, *split(pattern)])
    return f"SELECT pgguard.journal_store_pattern({arguments.as_string()})"


def stored_patterns(connection: Connection[Any]) -> list[Pattern]:
    """Oldest first."""
    with admin.transaction(connection):
        return [Pattern(*row) for row in connection.execute(PATTERNS)]


def has_event_trigger(connection: Connection[Any]) -> bool:
    with admin.transaction(connection):
        return connection.execute(HAS_EVENT_TRIGGER).rowcount > 0


def to_set_event_trigger(is_wanted: bool) -> list[str]:
    return [DROP_EVENT_TRIGGER, CREATE_EVENT_TRIGGER] if is_wanted else [DROP_EVENT_TRIGGER]


def renew(connection: Connection[Any]) -> Iterator[str]:
    """Move working triggers to the recorders that fit. Gives a notice for each table it leaves."""
    for table in status(connection)[0]:
        if table.is_partitioned:
            is_due = table.intent == Action.WATCH and not exposures(connection, [table])
            if is_due and table.to_watch() and (problem := change(connection, table.to_watch())):
                yield (
                    f"New partitions of {table.name} are not watched, until `pgguard journal watch`"
                    f" gives it a trigger: {problem}."
                )
        elif table.state is State.BROKEN:
            yield f"{table.name} counts as unwatched until `pgguard journal watch` mends it."
        elif table.state is State.WATCHED and table.to_watch():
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
