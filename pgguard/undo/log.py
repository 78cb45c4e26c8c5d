"""The history of a table's rows, or of one of them."""

from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import Final, NamedTuple

from psycopg import errors, sql
from psycopg.types.json import Jsonb

from pgguard.undo import history, records
from pgguard.undo.model import Connection, UndoError
from pgguard.undo.records import Change, Record

MAX_ENTRIES: Final = 10_000

NAMED: Final = """
    SELECT c.oid, c.oid::regclass::text
    FROM pg_class AS c JOIN pg_namespace AS n ON n.oid = relnamespace
    WHERE relkind IN ('r', 'p') AND nspname !~ '^pg_'
        AND nspname NOT IN ('information_schema', 'pgguard')
        AND %s::text IN (c.oid::regclass::text, nspname || '.' || relname, relname::text,
            quote_ident(relname))
    ORDER BY 2
"""
FAMILY: Final = """
    WITH RECURSIVE members (oid) AS (
        SELECT %s::oid
        UNION
        SELECT inhrelid FROM members JOIN pg_inherits ON inhparent = members.oid
    )
    SELECT array_agg(oid), array_agg(oid::regclass::text) FROM members
"""
# Each column, with the type that prints its values, and whether it is in a member's primary key. A
# cast to a domain would run its owner's code, and one to varchar(n) would cut the value.
COLUMNS: Final = """
    SELECT attname, format_type(base, CASE WHEN base = 'varchar'::regtype THEN -1
            ELSE greatest(atttypmod, (SELECT typtypmod FROM pg_type WHERE oid = atttypid)) END),
        EXISTS (
            SELECT FROM unnest(%(members)s::oid[]) AS member,
                pgguard.journal_key_names(member) AS key
            WHERE attname = ANY (key)
        ),
        has_column_privilege(attrelid, attnum, 'SELECT') AND NOT row_security_active(attrelid)
    FROM pg_attribute, pgguard.journal_base_type(atttypid) AS base
    WHERE attrelid = %(table)s AND attnum > 0 AND NOT attisdropped ORDER BY attnum
"""
# As the recorders have them.
PRINTING: Final = """
    SET LOCAL IntervalStyle = postgres; SET LOCAL TimeZone = 'UTC';
    SET LOCAL extra_float_digits = 3; SET LOCAL bytea_output = hex; SET LOCAL lc_monetary = 'C'
"""


class Entry(NamedTuple):
    record: Record
    change: Change


def parse_key(parts: Iterable[str]) -> dict[str, str]:
    """From `id=7` and the like. A bare value is given under the empty name."""
    key = {}
    for part in parts:
        name, equals, value = part.partition("=")
        name, value = (name.strip(), value) if equals else ("", part)
        if name in key:
            raise UndoError("bad_key", "give each column of the key once, as COLUMN=VALUE")
        key[name] = value
    return key


def entries(
    connection: Connection,
    table: str,
    key: Mapping[str, str],
    *,
    role: str | None = None,
    since: datetime | timedelta | None = None,
    until: datetime | timedelta | None = None,
    most: int = 100,
    longest: int = records.WHOLE_VALUES,
) -> list[Entry]:
    """Newest first, in the table and its partitions. A duration is a time so long ago."""
    with history.transaction(connection):
        connection.execute("SET LOCAL quote_all_identifiers = off")
        root = _find(connection, table)
        members, names = [], [table, f"public.{table}"]
        if root is not None:
            [(members, names)] = connection.execute(FAMILY, [root])
        if root is not None and key:
            key = _as_printed(connection, table, root, members, key)
        elif "" in key:
            raise UndoError("unknown", f"there is no table {table}")
        times = [history.moment(connection, each) for each in (since, until)]
        found = connection.execute(
            "SELECT * FROM pgguard.journal_log(%s::oid[], %s, %s, %s, %s, %s, %s, %s)",
            [members, names, Jsonb(key) if key else None, role, *times, most, longest],
        ).fetchall()
        if root is None and not found:
            raise UndoError(
                "unknown",
                f"there is no table {table}. Names are case-sensitive, and only the ledger's owner"
                " can search the rows of a dropped table",
            )
        holders = dict.fromkeys(holder for holder, *_ in found)
        works = [work for each in holders for work in history.search(connection, name=each, most=9)]
        by_id = records.described(connection, works)
    return [
        Entry(by_id[holder], by_id[holder].tables[oid].change(*images))
        for holder, oid, *images in found
        if holder in by_id
    ]


def _find(connection: Connection, table: str) -> int | None:
    """None leaves the chance that the journal knows a dropped table by that name."""
    named = connection.execute(NAMED, [table]).fetchall()
    if len(named) > 1:
        choices = ", ".join(name for _, name in named[:10])
        raise UndoError("ambiguous", f"several tables are called {table}. Name one of: {choices}")
    return int(named[0][0]) if named else None


def _as_printed(
    connection: Connection, table: str, root: int, members: list[int], key: Mapping[str, str]
) -> dict[str, str]:
    """The journal holds text, so that 07 and an upper-case UUID would otherwise match nothing."""
    columns = {
        name: rest
        for name, *rest in connection.execute(COLUMNS, {"table": root, "members": members})
    }
    key_names = [name for name, (_, is_key, _) in columns.items() if is_key]
    if list(key) == [""] and len(key_names) == 1:
        key = {key_names[0]: key[""]}
    connection.execute(PRINTING)
    printed = {}
    for name, value in key.items():
        if name not in (key_names or columns):  # an update keeps no other unchanged column
            known = "the primary key" if key_names else "any of the columns"
            choices = ", ".join(key_names or columns)
            raise UndoError(
                "bad_key",
                f"give a row of {table} as COLUMN=VALUE, by {known}: {choices}",
            )
        type_name, _, is_readable = columns[name]
        if not is_readable:
            raise UndoError(
                "privilege",
                f"finding a row needs SELECT on the column {name} of {table}, and no row security",
            )
        cast = sql.SQL("SELECT concat({}::{})").format(value, sql.SQL(type_name))
        try:
            [(printed[name],)] = connection.execute(cast)
        except errors.DataError as error:
            raise UndoError("bad_key", f"{name}: {error.diag.message_primary}") from error
    return printed
