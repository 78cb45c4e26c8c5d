"""Asks the server what a transaction has dropped, truncated or altered, by whatever route.

Each of those takes an exclusive lock, and a rollback to a savepoint releases it. One query
describes what is so locked. As a cursor it keeps the catalog from before the first write, but reads
the locks as they are when it is fetched. What it cannot see there, the transaction has created.

The client's search_path is in force, so every function, type and operator is qualified.
"""

import json
from collections.abc import Iterator
from typing import Any, Final, NamedTuple

_IS: Final = "OPERATOR(pg_catalog.=)"
_VARCHAR: Final = "1043"
_CURSOR: Final = '"pgguard.objects"'
_MY_LOCKS: Final = f"pg_catalog.pg_locks WHERE pid {_IS} pg_catalog.pg_backend_pid()"
_EXCLUSIVE: Final = f"mode {_IS} 'AccessExclusiveLock'"
_SCHEMA: Final = f"(SELECT nspname FROM pg_catalog.pg_namespace WHERE oid {_IS} relnamespace)"
_SCHEMAS: Final = "'pg_catalog.pg_namespace'::pg_catalog.regclass::pg_catalog.oid"


def _is_gone(catalog: str) -> str:
    """Functions see the catalog as it is now, whatever the snapshot."""
    return f"(pg_catalog.pg_identify_object({catalog}, oid, 0)).identity IS NULL"


# All in one row, so that a cursor which the client has moved gives none.
NOW: Final = f"""
    WITH held AS (
        SELECT relation, classid, objid, {_EXCLUSIVE} AS exclusive FROM {_MY_LOCKS}
            AND pg_catalog.pg_current_xact_id_if_assigned() IS NOT NULL
            AND mode {_IS} ANY ('{{RowExclusiveLock,AccessExclusiveLock}}')
    ) SELECT pg_catalog.json_build_array(
        ARRAY(SELECT relation FROM held WHERE exclusive AND relation IS NOT NULL),
        ARRAY(SELECT pg_catalog.json_build_array(
                oid, {_SCHEMA}, relname, pg_catalog.format('%I.%I', {_SCHEMA}, relname), relkind,
                {_is_gone("tableoid")}, relfilenode, pg_catalog.pg_relation_filenode(oid),
                reltablespace, relnatts,
                CASE WHEN reltuples OPERATOR(pg_catalog.>) 0::pg_catalog.float4
                    THEN pg_catalog.pg_relation_size(oid) END,
                ARRAY(SELECT pg_catalog.json_build_array(
                        attnum, pg_catalog.quote_ident(attname), attisdropped, atttypid, atttypmod,
                        xmin, pg_catalog.concat(attname, attnotnull, atthasdef, atthasmissing))
                    FROM pg_catalog.pg_attribute WHERE attrelid {_IS} class.oid
                        AND attnum OPERATOR(pg_catalog.>) 0::pg_catalog.int2))
            FROM pg_catalog.pg_class class
            WHERE oid {_IS} ANY (ARRAY(SELECT relation FROM held WHERE exclusive))
                AND relkind {_IS} ANY ('{{r,p,f,c}}')
                AND relpersistence OPERATOR(pg_catalog.<>) 't'),
        ARRAY(SELECT pg_catalog.quote_ident(nspname) FROM pg_catalog.pg_namespace
            WHERE oid {_IS} ANY (ARRAY(
                SELECT objid FROM held WHERE exclusive AND classid {_IS} {_SCHEMAS}))
                AND {_is_gone("tableoid")}),
        ARRAY(SELECT objid FROM held WHERE exclusive AND classid {_IS} {_SCHEMAS}),
        ARRAY(SELECT {_SCHEMA} FROM pg_catalog.pg_class WHERE relname {_IS} 'approval_requests'
            AND oid {_IS} ANY (ARRAY(SELECT relation FROM held))))""".encode()
DECLARE_EARLIER: Final = f"DECLARE {_CURSOR} NO SCROLL CURSOR FOR".encode() + NOW
FETCH_EARLIER: Final = f"FETCH ALL {_CURSOR}".encode()

# Whether it has dropped or altered anything yet. A row's age is 0 or less if it wrote that row.
_IS_OWN: Final = "pg_catalog.int4range(-1000000, 1) OPERATOR(pg_catalog.@>) pg_catalog.age(xmin)"
HAS_RESHAPED: Final = f"""
    SELECT FROM (
        SELECT relation AS oid, classid FROM {_MY_LOCKS} AND {_EXCLUSIVE}
            AND pg_catalog.pg_current_xact_id_if_assigned() IS NOT NULL OFFSET 0) held
    WHERE classid {_IS} {_SCHEMAS} OR oid IS NOT NULL AND (
        {_is_gone("'pg_catalog.pg_class'::pg_catalog.regclass")}
        OR EXISTS (SELECT FROM pg_catalog.pg_class WHERE oid {_IS} held.oid AND {_IS_OWN} OFFSET 0)
        OR EXISTS (SELECT FROM pg_catalog.pg_attribute
            WHERE attrelid {_IS} held.oid AND {_IS_OWN} OFFSET 0))
    LIMIT 1""".encode()

# What the name $1 stands for here, and the first of the columns in $2. `Target` reads its row.
RESOLVE: Final = f"""
    SELECT pg_catalog.json_build_array(
        oid, pg_catalog.format('%I.%I', {_SCHEMA}, relname), relkind {_IS} ANY ('{{r,p}}'),
        relpersistence {_IS} 't', relhassubclass,
        EXISTS (SELECT FROM {_MY_LOCKS} AND {_EXCLUSIVE} AND relation {_IS} class.oid),
        (SELECT pg_catalog.min(attnum) FROM pg_catalog.pg_attribute
            WHERE attrelid {_IS} class.oid AND attname {_IS} ANY (ARRAY(SELECT
                pg_catalog.json_array_elements_text($2::pg_catalog.json)::pg_catalog.name))))
    FROM pg_catalog.pg_class class
    WHERE oid {_IS} pg_catalog.to_regclass($1::pg_catalog.text)::pg_catalog.oid""".encode()


class Target(NamedTuple):
    oid: str
    name: str
    is_table: bool
    is_temporary: bool
    has_children: bool
    is_locked: bool  # exclusively, as all is that the transaction has created or altered
    first_column: int | None


class Column(NamedTuple):
    number: int
    name: str
    is_dropped: bool
    type: str
    modifier: int
    version: str
    traits: str  # what else gives its row a new version


class Relation(NamedTuple):
    oid: str
    schema: str
    bare_name: str
    name: str  # qualified, and quoted where SQL needs it
    kind: str
    is_gone: bool
    file: str
    file_now: str | None
    tablespace: str
    last_column: int
    bytes_now: int | None  # if the statistics say that it had rows
    columns: list[Column]


class Locked:
    """One answer. Above READ COMMITTED, `NOW` may hold two versions of a relation or column."""

    def __init__(self, answer: str) -> None:
        oids, relations, dropped_schemas, schemas, ledgers = json.loads(answer)
        self.oids: set[str] = set(oids)
        self.relations = [_relation(each) for each in relations]
        self.dropped_schemas: list[str] = dropped_schemas
        self.holds_any = bool(oids or schemas)
        self.wrote_requests = "pgguard" in ledgers
        self._last_columns = {each.oid: each.last_column for each in self.relations}

    def has_created(self, target: Target) -> bool:
        """Whether the table, or each column named, is temporary or the transaction's own."""
        if not target.is_table or target.is_temporary:
            return target.is_table
        if target.oid in self._last_columns:
            return (target.first_column or 0) > self._last_columns[target.oid]
        # To become a new table's child, an old one must be locked.
        return target.is_locked and not (target.has_children and self.relations)


def _relation(fields: list[Any]) -> Relation:
    return Relation._make([*fields[:-1], [Column(*each) for each in fields[-1]]])


class Hints:
    """What the transaction's texts add, where a rewrite of a table has covered the tracks."""

    def __init__(self) -> None:
        self.truncated: set[str] = set()  # by bare name
        self.has_using = False  # a change of type may have computed the column anew
        self.ran_code = False

    def note_truncation(self, names: list[str]) -> None:
        self.truncated.update(names)

    def note_using(self) -> None:
        self.has_using = True

    def note_code(self) -> None:
        self.ran_code = True


class Reshaping:
    """What became of one relation that existed before the transaction."""

    def __init__(self, was: Relation, now: list[Relation], locked: Locked, hints: Hints) -> None:
        self.was = was
        # A rewrite builds a new table and takes over its file, which is named for that table.
        self._is_rewritten = was.file_now in locked.oids and was.file_now != was.file
        self._now = now
        self._hints = hints
        self.is_truncated = not was.is_gone and self._is_truncated()
        self.losses = list(self._losses())
        shapes = {_shape(each) for each in now}
        self.is_altered = bool(self.losses) or was.is_gone or shapes != {_shape(was)}

    def _is_truncated(self) -> bool:
        was = self.was
        is_named = was.bare_name in self._hints.truncated
        if was.kind != "r":
            return was.kind == "f" and is_named
        if was.file_now == was.file:
            return False
        is_moved = any(each.tablespace != was.tablespace for each in self._now)
        return is_named or was.bytes_now == 0 or not (self._is_rewritten or is_moved)

    def _losses(self) -> Iterator[str]:
        was = self.was
        if was.is_gone:
            if was.kind in "rp":
                yield f"drop table {was.name}"
            return
        if self.is_truncated:
            yield f"truncate {was.name}"
        if was.kind == "f":
            return
        before = {column.number: column for column in was.columns if not column.is_dropped}
        for new in [column for each in self._now for column in each.columns]:
            old = before.get(new.number)
            if old is not None and new.is_dropped:
                yield f"drop column {was.name}.{old.name}"
            elif old is not None and self._is_retyped(old, new):
                yield f"change the type of column {was.name}.{old.name}"

    def _is_retyped(self, old: Column, new: Column) -> bool:
        """With the same type and no rewrite, as for a longer varchar, no value has changed."""
        if old.type != new.type:
            return True
        if not self._is_rewritten or old.version == new.version:
            return False
        hints = self._hints
        if old.modifier == new.modifier:  # TYPE ... USING may name the type that the column had
            return hints.has_using or (hints.ran_code and old.traits == new.traits)
        is_longer = old.type == _VARCHAR and (new.modifier < 0 or 0 <= old.modifier < new.modifier)
        return hints.has_using or hints.ran_code or not is_longer


def _shape(relation: Relation) -> tuple[object, ...]:
    return relation.name, frozenset([(each.name, each.type) for each in relation.columns])


def compare(earlier: Locked, now: Locked | None, hints: Hints) -> list[Reshaping]:
    versions: dict[str, list[Relation]] = {}
    for each in now.relations if now else []:
        versions.setdefault(each.oid, []).append(each)
    return [Reshaping(was, versions.get(was.oid, []), earlier, hints) for was in earlier.relations]
