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

_LOCKS: Final = "pg_catalog.pg_lock_status()"  # pg_locks, without a view to plan
_MINE: Final = f"pid {_IS} pg_catalog.pg_backend_pid()"
_XID: Final = "pg_catalog.pg_current_xact_id_if_assigned()"
_HAS_XID: Final = f"{_XID} IS NOT NULL"


# Listing the locks visits every backend's slot, so it is left out if nothing was written.
_FOR_WRITING: Final = f"""{_HAS_XID} AND {_MINE} AND locktype {_IS} 'relation'
    AND relation OPERATOR(pg_catalog.>=) {_FIRST_USER_OID}
    AND mode {_IS} ANY ('{{RowExclusiveLock,AccessExclusiveLock}}')"""
_HELD: Final = f"(SELECT DISTINCT relation AS oid FROM {_LOCKS} WHERE {_FOR_WRITING}) held"


def _counts(*oids: str) -> str:
    actions = ("inserted", "updated", "deleted")
    calls = [
        f"pg_catalog.pg_stat_get_xact_tuples_{each}({oid})" for oid in oids for each in actions
    ]
    return f"pg_catalog.concat_ws(':', {', '.join(calls)})"


def _tally(source: str, more: str = "") -> bytes:
    """One string of oid:inserted:updated:deleted, for the tables where they are not all 0."""
    return f"""
    SELECT pg_catalog.string_agg(pg_catalog.concat(oid, ':', counts), ','){more}
    FROM (SELECT oid, {_counts("oid")} AS counts FROM {source} OFFSET 0) counted
    WHERE counts OPERATOR(pg_catalog.<>) '0:0:0'""".encode()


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


def _families(table: str, name: str, members: str) -> str:
    """The names of the table, and of all that it inherits from, as a JSON array.

    The server clears a hash table for each table, as large as it expects the family to be. A
    set-returning function inside the recursion would make that a few hundred kilobytes.
    """
    return f"""pg_catalog.to_json(ARRAY(
        WITH RECURSIVE lineage(oid) AS (
            SELECT {table}
            UNION
            SELECT inhparent FROM lineage, LATERAL (SELECT inhparent FROM pg_catalog.pg_inherits
                WHERE inhrelid {_IS} lineage.oid OFFSET 0) parent
        ) SELECT {name} FROM {members} family))"""


# Functions see the catalog as it is now, also at REPEATABLE READ.
_FAMILIES_NOW: Final = _families(
    "relation",
    """pg_catalog.array_to_string((pg_catalog.pg_identify_object_as_address(
        'pg_catalog.pg_class'::pg_catalog.regclass, family.oid, 0)).object_names, '.')""",
    "(TABLE lineage UNION ALL SELECT pg_catalog.pg_partition_ancestors(relation))",
)
_SCHEMA: Final = f"(SELECT nspname FROM pg_catalog.pg_namespace WHERE oid {_IS} relnamespace)"
_FAMILIES_EARLIER: Final = _families(
    "held.oid",
    f"""(SELECT pg_catalog.concat({_SCHEMA}, '.', relname)
        FROM pg_catalog.pg_class WHERE oid {_IS} family.oid)""",
    "lineage",
)
# Unless the transaction has written to pg_class, pg_namespace or pg_inherits, no table's earlier
# name, file or parent differs.
_AFTER_DDL: Final = f"""{_counts("'1259'", "'2615'", "'2611'")}
    OPERATOR(pg_catalog.<>) '0:0:0:0:0:0:0:0:0'"""
# Runs the query in $1 under its own snapshot, but plans it only if it is needed. The answer comes
# through a setting, since query_to_xml() needs libxml as soon as there is a column.
EARLIER: Final = f"""
    SELECT CASE WHEN pg_catalog.query_to_xml($1, false, true, '') IS NOT NULL
        THEN pg_catalog.current_setting('pgguard.earlier') END
    WHERE {_AFTER_DDL}""".encode()
DECLARE_EARLIER: Final = f"DECLARE {_CURSOR} NO SCROLL CURSOR FOR ".encode() + EARLIER


class Queries:
    """Their rows are read by `changes.find_changes`."""

    def __init__(self, now: str, earlier: str) -> None:
        self.locked = f"""
        SELECT pg_catalog.current_setting('track_counts'), locked.*, {_XID}
        FROM (SELECT) one LEFT JOIN (
            SELECT relation, object.schema, object.identity, mode {_IS} 'AccessExclusiveLock',
                pg_catalog.pg_relation_filenode(relation), {_counts("relation")}, {now}
            FROM {_LOCKS}, pg_catalog.pg_identify_object(
                'pg_catalog.pg_class'::pg_catalog.regclass, relation, 0) object
            WHERE {_FOR_WRITING} AND (object.identity IS NULL OR object.type {_IS} 'table')
        ) locked ON true""".encode()
        # The parameter of EARLIER and DECLARE_EARLIER. A row's age is 0 or less when this
        # transaction has written it.
        self.earlier = f"""
        SELECT FROM pg_catalog.set_config('pgguard.earlier', pg_catalog.concat(pg_catalog.to_json(
            ARRAY(SELECT pg_catalog.json_build_array(
                held.oid, pg_catalog.format('%I.%I', {_SCHEMA}, relname), relfilenode,
                pg_catalog.int4range(-1000000, 1) OPERATOR(pg_catalog.@>) age, {earlier})
            FROM {_HELD}, LATERAL (
                SELECT relnamespace, relname, relfilenode, pg_catalog.age(xmin)
                FROM pg_catalog.pg_class WHERE oid {_IS} held.oid AND relkind {_IS} ANY ('{{r,p}}')
                    AND relpersistence OPERATOR(pg_catalog.<>) 't' OFFSET 0) class))), true)
        """.encode()


LOCKED_COLUMNS: Final = 9  # of `Queries.locked`
WITH_FAMILIES: Final = Queries(_FAMILIES_NOW, _FAMILIES_EARLIER)
WITHOUT_FAMILIES: Final = Queries("NULL", "NULL")
FETCH_EARLIER: Final = f"FETCH ALL {_CURSOR}".encode()
CLOSE_EARLIER: Final = f"CLOSE {_CURSOR}".encode()

_WRITE_LOCKS: Final = f"""{_LOCKS} WHERE {_MINE} AND (locktype {_IS} 'object'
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
