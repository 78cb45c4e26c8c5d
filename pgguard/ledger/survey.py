"""Asks the server what a transaction has changed, by whatever route.

Postgres counts each backend's row changes, but the counts include earlier transactions, so a
baseline is subtracted. They also include subtransactions that were rolled back, so a table counts
only while the transaction holds a write lock on it: a rollback releases that lock. TRUNCATE
resets the counts, and shows instead as a new file under an exclusive lock.

The client's search_path is in force, so every function, type and operator is qualified.
"""

import json
from typing import Final

_ROW_COUNT: Final = """
    pg_catalog.pg_stat_get_xact_tuples_inserted({0})
    OPERATOR(pg_catalog.+) pg_catalog.pg_stat_get_xact_tuples_updated({0})
    OPERATOR(pg_catalog.+) pg_catalog.pg_stat_get_xact_tuples_deleted({0})"""
_FIRST_USER_OID: Final = "16384::pg_catalog.oid"

# One string, searched in place: a schema may have 100,000 tables and a transaction changes few.
BASELINE: Final = f"""
    SELECT pg_catalog.string_agg(pg_catalog.concat(
        ',', c.oid, ':', pg_catalog.pg_relation_filenode(c.oid), ':', {_ROW_COUNT.format("c.oid")}
    ), '')
    FROM pg_catalog.pg_class c
    WHERE c.relkind OPERATOR(pg_catalog.=) 'r' AND c.relpersistence OPERATOR(pg_catalog.<>) 't'
      AND c.oid OPERATOR(pg_catalog.>=) {_FIRST_USER_OID}""".encode()

# Taken with the baseline, so that renaming or dropping a table does not shed its checks.
WATCHED: Final = b"""
    WITH RECURSIVE family(position, oid) AS (
        SELECT wanted.position, pg_catalog.to_regclass(wanted.name)::pg_catalog.oid
        FROM pg_catalog.json_array_elements_text($1::pg_catalog.json)
            WITH ORDINALITY wanted(name, position)
        UNION
        SELECT family.position, i.inhrelid
        FROM family JOIN pg_catalog.pg_inherits i ON i.inhparent OPERATOR(pg_catalog.=) family.oid
    )
    SELECT oid, position FROM family WHERE oid IS NOT NULL"""

LOCKED: Final = f"""
    SELECT held.oid, object.type, object.schema, object.identity, held.exclusive,
        pg_catalog.pg_relation_filenode(held.oid), {_ROW_COUNT.format("held.oid")},
        pg_catalog.array_to_string(ARRAY(
            SELECT relid::pg_catalog.oid FROM pg_catalog.pg_partition_ancestors(held.oid)), ',')
    FROM (
        SELECT relation AS oid,
            pg_catalog.bool_or(mode OPERATOR(pg_catalog.=) 'AccessExclusiveLock') AS exclusive
        FROM pg_catalog.pg_locks
        WHERE pid OPERATOR(pg_catalog.=) pg_catalog.pg_backend_pid()
          AND locktype OPERATOR(pg_catalog.=) 'relation'
          AND relation OPERATOR(pg_catalog.>=) {_FIRST_USER_OID}
          AND mode OPERATOR(pg_catalog.=) ANY ('{{RowExclusiveLock,AccessExclusiveLock}}')
        GROUP BY relation
    ) held, pg_catalog.pg_identify_object(
        'pg_catalog.pg_class'::pg_catalog.regclass, held.oid, 0) object
    WHERE object.type IS NULL OR object.type OPERATOR(pg_catalog.=) 'table'""".encode()

CONDITIONS: Final = (
    b"SELECT pg_catalog.current_setting('track_counts'),"
    b" pg_catalog.current_setting('transaction_isolation')"
)
# A check's functions and operators must not depend on the client's search_path.
PIN_SEARCH_PATH: Final = b"""
    SELECT pg_catalog.set_config('search_path', 'pg_catalog, public, pg_temp', true)
    FROM pg_catalog.set_config(
        'pgguard.search_path', pg_catalog.current_setting('search_path'), true)"""
RESTORE_SEARCH_PATH: Final = (
    b"SELECT pg_catalog.set_config("
    b"'search_path', pg_catalog.current_setting('pgguard.search_path'), true)"
)
HAS_WRITTEN: Final = b"SELECT pg_catalog.pg_current_xact_id_if_assigned() IS NOT NULL"

Row = list[bytes | None]


class Change:
    """What happened to one table."""

    def __init__(self, name: str, rows: int, emptied: bool, watched_as: frozenset[str]) -> None:
        self.name = name
        self.rows = rows
        self.emptied = emptied  # truncated or rewritten, so that no count of rows exists
        self.watched_as = watched_as  # the checks' tables that it is, or is a partition of

    def plus(self, later: "Change") -> "Change":
        return Change(
            later.name,
            self.rows + later.rows,
            self.emptied or later.emptied,
            self.watched_as | later.watched_as,
        )


def watched_parameter(tables: list[str]) -> bytes:
    quoted = [
        ".".join(['"' + part.replace('"', '""') + '"' for part in table.split(".", 1)])
        for table in tables
    ]
    return json.dumps(quoted).encode()


class Baseline:
    def __init__(self, counts: bytes, tables: list[str], watched: list[Row]) -> None:
        self._counts = counts + b","
        self._tables = tables
        self._watched: dict[bytes, list[str]] = {}
        for oid, position in watched:
            self._watched.setdefault(oid or b"", []).append(tables[int(position or b"") - 1])

    def changes(self, locked: list[Row], codec: str) -> dict[bytes, Change]:
        """The tables changed since the baseline, by oid, given the result of LOCKED."""
        changes: dict[bytes, Change] = {}
        for row in locked:
            oid, kind, schema, identity, exclusive, file, count, ancestors = [v or b"" for v in row]
            if schema == b"pgguard" or schema.startswith(b"pg_temp"):
                continue
            old_file, old_count = self._entry(oid)
            dropped = not kind and bool(old_file)
            rows = int(count) - old_count if kind else 0
            replaced = bool(kind and old_file) and exclusive == b"t" and file != old_file
            if rows or replaced or dropped:
                name = identity.decode(codec, "replace") or f"dropped table {int(oid)}"
                watched_as = self._watched_as([oid, *ancestors.split(b",")], name)
                changes[oid] = Change(name, max(rows, 0), replaced or rows < 0, watched_as)
        return changes

    def _entry(self, oid: bytes) -> tuple[bytes, int]:
        start = self._counts.find(b"," + oid + b":")
        if start < 0:
            return b"", 0
        fields = self._counts[start : self._counts.find(b",", start + 1)].split(b":")
        return fields[1], int(fields[2])

    def _watched_as(self, lineage: list[bytes], name: str) -> frozenset[str]:
        tables = [table for oid in lineage for table in self._watched.get(oid, [])]
        # A table that this transaction created is known by its name alone.
        return frozenset(tables + [t for t in self._tables if t == name.replace('"', "")])
