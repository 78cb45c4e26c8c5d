"""Asks the server what a transaction has changed, by whatever route, at a cost that follows the
tables which it touched and not the size of the schema.

Postgres counts each backend's row changes, but the counts include earlier transactions until they
are flushed, so a baseline is subtracted. They also include subtransactions that were rolled back,
so a table counts only while the transaction holds a write lock on it: a rollback releases that.
TRUNCATE shows as a new file, and DROP and RENAME as a new catalog, against a cursor that keeps the
catalog's snapshot from before the first write.

The client's search_path is in force, so every function, type and operator is qualified.
"""

import json
from typing import Final

_IS: Final = "OPERATOR(pg_catalog.=)"
_FIRST_USER_OID: Final = "16384::pg_catalog.oid"
_CURSOR: Final = '"pgguard.catalog"'
_FIRST_TO_FLUSH: Final = 15

_MY_LOCKS: Final = f"pg_catalog.pg_locks WHERE pid {_IS} pg_catalog.pg_backend_pid()"
_XID: Final = "pg_catalog.pg_current_xact_id_if_assigned()"
_HAS_XID: Final = f"{_XID} IS NOT NULL"


def _held(condition: str) -> str:
    """pg_locks visits every backend's slot, so it is read only when `condition` holds."""
    return f"""(
    SELECT relation AS oid, pg_catalog.bool_or(mode {_IS} 'AccessExclusiveLock') AS exclusive
    FROM {_MY_LOCKS} AND {condition} AND locktype {_IS} 'relation'
        AND relation OPERATOR(pg_catalog.>=) {_FIRST_USER_OID}
        AND mode {_IS} ANY ('{{RowExclusiveLock,AccessExclusiveLock}}')
    GROUP BY relation) held"""


def _counts(oid: str) -> str:
    actions = ("inserted", "updated", "deleted")
    calls = ", ".join([f"pg_catalog.pg_stat_get_xact_tuples_{each}({oid})" for each in actions])
    return f"pg_catalog.concat_ws(':', {calls})"


def _tally(source: str, more: str = "") -> bytes:
    """One string of oid:inserted:updated:deleted, for the tables where they are not all 0."""
    return f"""
    SELECT pg_catalog.string_agg(pg_catalog.concat(oid, ':', counts), ','){more}
    FROM (SELECT oid, {_counts("oid")} AS counts FROM {source} OFFSET 0) counted
    WHERE counts OPERATOR(pg_catalog.<>) '0:0:0'""".encode()


_HELD: Final = _held(_HAS_XID)
# Unless the transaction has written to these, no table's earlier name, file or parent differs.
_CATALOGS: Final = "'{pg_catalog.pg_class,pg_catalog.pg_namespace,pg_catalog.pg_inherits}'"
_HELD_AFTER_DDL: Final = _held(f"""{_HAS_XID} AND EXISTS (
    SELECT FROM pg_catalog.unnest({_CATALOGS}::pg_catalog.regclass[]) catalog
    WHERE {_counts("catalog")} OPERATOR(pg_catalog.<>) '0:0:0')""")
COUNTERS: Final = _tally(_HELD)

_EVERY_TABLE: Final = f"""pg_catalog.pg_class
    WHERE relkind {_IS} 'r' AND oid OPERATOR(pg_catalog.>=) {_FIRST_USER_OID}"""
# A pooler makes up the pid in its cancel key, and its backend may come from another client.
_IS_POOLED: Final = "pg_catalog.pg_backend_pid() OPERATOR(pg_catalog.<>) {}::pg_catalog.int8"
_FLUSH: Final = ", pg_catalog.pg_stat_force_next_flush()"


def _reached(scan_anyway: str) -> str:
    """The tables named in $1, their partitions, and what their foreign keys cascade to.

    A trigger or rule could lead anywhere, so then it is every table.
    """
    return f"""(
    WITH RECURSIVE reached(oid) AS (
        SELECT oid FROM pg_catalog.pg_class WHERE relname {_IS} ANY (ARRAY(
            SELECT pg_catalog.json_array_elements_text($1::pg_catalog.json)::pg_catalog.name))
        UNION
        SELECT pg_catalog.unnest(pg_catalog.array_cat(
            ARRAY(SELECT inhrelid FROM pg_catalog.pg_inherits WHERE inhparent {_IS} reached.oid),
            ARRAY(SELECT tgconstrrelid FROM pg_catalog.pg_trigger WHERE tgrelid {_IS} reached.oid
                AND tgfoid::pg_catalog.regproc::pg_catalog.text
                    OPERATOR(pg_catalog.~) 'RI_FKey_(cascade|set)')))
        FROM reached
    ), found AS (SELECT ARRAY(SELECT oid FROM reached) AS oids)
    SELECT pg_catalog.unnest(oids) AS oid FROM found
    UNION
    SELECT oid FROM {_EVERY_TABLE} AND (SELECT {scan_anyway}
        OR EXISTS (SELECT FROM pg_catalog.pg_rewrite WHERE ev_class {_IS} ANY (oids) OFFSET 0)
        OR EXISTS (SELECT FROM pg_catalog.pg_trigger WHERE tgrelid {_IS} ANY (oids)
            AND NOT tgisinternal AND NOT pg_catalog.starts_with(tgname, 'pgguard') OFFSET 0)
        FROM found)) reached"""


_SCAN: Final = _tally(_EVERY_TABLE)
_SCAN_AND_FLUSH: Final = _tally(_EVERY_TABLE, _FLUSH)
SCAN_IF_POOLED: Final = _tally(
    f"{_EVERY_TABLE} AND {_IS_POOLED.format('$1')}", f"{_FLUSH}, {_IS_POOLED.format('$1')}"
)
ONLY_FLUSH: Final = b"SELECT" + _FLUSH[1:].encode()  # its void reads as an empty tally
_TRACE: Final = _tally(_reached("false"))
_TRACE_AND_FLUSH: Final = _tally(_reached(_IS_POOLED.format("$2")), _FLUSH)


def counters(tables: list[str] | None, pid: int | None, version: int) -> tuple[bytes, list[str]]:
    """The statement and parameters that read the counters of these tables; None is all.

    `pid` is given as a transaction begins. That also has the server flush its counters when it is
    next idle, so that the transaction after it need read none.
    """
    if pid is None:
        return (_SCAN, []) if tables is None else (_TRACE, [json.dumps(tables)])
    if version < _FIRST_TO_FLUSH:
        return _SCAN, []
    if tables is None:
        return _SCAN_AND_FLUSH, []
    if tables:
        return _TRACE_AND_FLUSH, [json.dumps(tables), str(pid)]
    return SCAN_IF_POOLED, [str(pid)]


def flush_when_idle(version: int) -> list[bytes]:
    """What keeps this transaction's counts out of the next one's, where the server can do that."""
    return [ONLY_FLUSH] if version >= _FIRST_TO_FLUSH else []


def _families(name: str, ancestors: str) -> str:
    """The names of the held table, and of all that it inherits from, as a JSON array."""
    return f"""(
        WITH RECURSIVE family(oid) AS (
            SELECT held.oid {ancestors}
            UNION
            SELECT pg_catalog.unnest(ARRAY(
                SELECT inhparent FROM pg_catalog.pg_inherits WHERE inhrelid {_IS} family.oid))
            FROM family
        ) SELECT pg_catalog.json_agg({name}) FROM family)"""


# Functions see the catalog as it is now, also at REPEATABLE READ.
_FAMILIES_NOW: Final = _families(
    """pg_catalog.array_to_string((pg_catalog.pg_identify_object_as_address(
        'pg_catalog.pg_class'::pg_catalog.regclass, family.oid, 0)).object_names, '.')""",
    "UNION SELECT relid FROM pg_catalog.pg_partition_ancestors(held.oid)",
)
_SCHEMA: Final = f"(SELECT nspname FROM pg_catalog.pg_namespace WHERE oid {_IS} relnamespace)"
_FAMILIES_EARLIER: Final = _families(
    f"""(SELECT pg_catalog.concat({_SCHEMA}, '.', relname)
        FROM pg_catalog.pg_class WHERE oid {_IS} family.oid)""",
    "",
)


class Queries:
    """Their rows are read by `changes.find_changes`."""

    def __init__(self, now: str, earlier: str) -> None:
        self.locked = f"""
        SELECT pg_catalog.current_setting('track_counts'), locked.*, {_XID}
        FROM (SELECT) one LEFT JOIN (
            SELECT held.oid, object.schema, object.identity, held.exclusive,
                pg_catalog.pg_relation_filenode(held.oid), {_counts("held.oid")}, {now}
            FROM {_HELD}, pg_catalog.pg_identify_object(
                'pg_catalog.pg_class'::pg_catalog.regclass, held.oid, 0) object
            WHERE object.identity IS NULL OR object.type {_IS} 'table'
        ) locked ON true""".encode()
        # A row's age is 0 or less when this transaction has written it.
        self.earlier = f"""
        SELECT held.oid, pg_catalog.format('%I.%I', {_SCHEMA}, relname), relfilenode,
            pg_catalog.int4range(-1000000, 1) OPERATOR(pg_catalog.@>) age, {earlier}
        FROM {_HELD_AFTER_DDL}, LATERAL (
            SELECT relnamespace, relname, relfilenode, pg_catalog.age(xmin) FROM pg_catalog.pg_class
            WHERE oid {_IS} held.oid AND relkind {_IS} ANY ('{{r,p}}')
                AND relpersistence OPERATOR(pg_catalog.<>) 't' OFFSET 0) class""".encode()
        self.declare_earlier = f"DECLARE {_CURSOR} NO SCROLL CURSOR FOR".encode() + self.earlier


WITH_FAMILIES: Final = Queries(_FAMILIES_NOW, _FAMILIES_EARLIER)
WITHOUT_FAMILIES: Final = Queries("NULL", "NULL")
FETCH_EARLIER: Final = f"FETCH ALL {_CURSOR}".encode()
CLOSE_EARLIER: Final = f"CLOSE {_CURSOR}".encode()

_WRITE_LOCKS: Final = f"""{_MY_LOCKS} AND (locktype {_IS} 'object'
    OR locktype {_IS} 'relation' AND mode OPERATOR(pg_catalog.<>) 'AccessShareLock')"""
# For a transaction that may have taken its id by asking for it. A write also keeps a lock or, if it
# is to a catalog or a large object, shows in the counters.
USED_XID: Final = f"""SELECT {_HAS_XID} AND (
    EXISTS (SELECT FROM {_WRITE_LOCKS})
    OR NOT pg_catalog.current_setting('track_counts')::pg_catalog.bool
    OR EXISTS (SELECT FROM pg_catalog.pg_class
        WHERE oid OPERATOR(pg_catalog.<) {_FIRST_USER_OID} AND relkind {_IS} 'r'
            AND {_counts("oid")} OPERATOR(pg_catalog.<>) '0:0:0'))""".encode()

# A transaction id alone does not tell. A write to a foreign table takes none, and nextval() takes
# one only when it happens to log the sequence, which no key covers anyway.
_HAS_WRITTEN: Final = f"""
    SELECT CASE
        WHEN pg_catalog.bool_or(kind {_IS} 'foreign table') THEN true
        WHEN pg_catalog.bool_or(kind {_IS} 'sequence')
            THEN pg_catalog.bool_or(kind OPERATOR(pg_catalog.<>) 'sequence')
        ELSE %b END, {_XID}
    FROM (
        SELECT COALESCE((pg_catalog.pg_identify_object(
            'pg_catalog.pg_class'::pg_catalog.regclass, relation, 0)).type, 'other') AS kind
        FROM {_WRITE_LOCKS}
    ) locked""".encode()
HAS_WRITTEN: Final = _HAS_WRITTEN % _HAS_XID.encode()
HAS_WRITTEN_BEYOND_XID: Final = _HAS_WRITTEN % (b"(%b)" % USED_XID)
