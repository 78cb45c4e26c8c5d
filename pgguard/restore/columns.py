"""Puts back dropped columns and retyped values.

Each value is matched to today's row, and the table is then rewritten by ALTER COLUMN ... TYPE with
a lookup. Unlike an UPDATE, that fires no trigger and meets no rule or policy.
"""

from collections.abc import Iterator
from typing import Final

import psycopg
from psycopg import errors

from pgguard.restore.model import Column, Copy, RestoreError, Result, Step, counted
from pgguard.restore.owners import Owners
from pgguard.restore.rows import find_table, source, unobstructed

FAMILY: Final = """
    SELECT oid::regclass::text, pg_get_userbyid(relowner) FROM pg_class
    WHERE oid IN (SELECT inhrelid FROM pg_inherits) AND relkind = 'r'
        AND %s::regclass = ANY (pgguard.kept_ancestors(oid))
"""
TYPE_TODAY: Final = """
    SELECT format_type(atttypid, atttypmod) FROM pg_attribute
    WHERE attrelid = %s::regclass AND quote_ident(attname) = %s
"""
LOOKUP: Final = """
    CREATE TABLE {map} (relation oid, address tid, value {type}, PRIMARY KEY (relation, address));
    CREATE FUNCTION {map}_has(oid, tid) RETURNS boolean LANGUAGE sql STABLE
    AS 'SELECT EXISTS (SELECT FROM {map} WHERE relation = $1 AND address = $2)';
    CREATE FUNCTION {map}_of(oid, tid) RETURNS {type} LANGUAGE sql STABLE
    AS 'SELECT value FROM {map} WHERE relation = $1 AND address = $2'
"""
# Rows with equal keys are alike in all that is left of them, so any pairing is as good.
MATCH: Final = """
    WITH kept AS (
        SELECT *, row_number() OVER (PARTITION BY key ORDER BY place) AS twin FROM (
            SELECT b.place, concat(ROW({kept_key})) COLLATE "C" AS key, (b.kept).{name} AS value,
                concat(ROW({left_as})) COLLATE "C" AS left_as
            FROM {sources}) AS each
    ), today AS (
        SELECT *, row_number() OVER (PARTITION BY key ORDER BY address) AS twin FROM (
            SELECT tableoid AS relation, ctid AS address, concat(ROW({key})) COLLATE "C" AS key,
                concat(ROW({is_now})) COLLATE "C" AS is_now
            FROM ONLY {table} AS t) AS each
    ), paired AS (
        SELECT relation, address, value, left_as = is_now AS is_match
        FROM kept LEFT JOIN today USING (key, twin)
    ), stored AS (
        INSERT INTO {map} SELECT relation, address, value FROM paired WHERE is_match
    )
    SELECT count(*) FROM paired WHERE is_match IS NULL AND num_nonnulls(value) = 1
"""


class Columns:
    """Those that one statement dropped or retyped."""

    def __init__(self, owners: Owners, step: Step, copies: list[Copy], result: Result) -> None:
        self._owners = owners
        self._step = step
        self._copies = copies
        self._result = result
        # A child's own column of that name may have outlived its parent's.
        self._gone = {each.address[1:] for each in step.objects if each.address and each.address[2]}
        self.owner_of: dict[str, str] = {}
        for copy in copies:
            self._check(copy)

    def _check(self, copy: Copy) -> None:
        self.owner_of[copy.name], today = find_table(self._owners, self._step, copy)
        for column in copy.columns:
            name = f"{copy.name}.{column.name}"
            if self._is_dropped(copy, column) and column.name in today:
                raise RestoreError(
                    "name_taken",
                    f"the name of the column {name} has been taken since. Rename the new column",
                )
            if column.fate != "drop" and column.name not in today and (copy.read or column.fate):
                raise RestoreError(
                    "conflict",
                    f"the column {name} has been dropped or renamed since, and is needed to put"
                    " values back. Bring it back under that name first",
                )

    def _is_dropped(self, copy: Copy, column: Column) -> bool:
        return column.fate == "drop" and (copy.relation, column.number) in self._gone

    def _lost(self, copy: Copy) -> list[Column]:
        return [
            c for c in copy.columns if c.fate and (c.fate != "drop" or self._is_dropped(copy, c))
        ]

    def retyped(self) -> Iterator[tuple[Copy, Column]]:
        return ((copy, c) for copy in self._copies for c in self._lost(copy) if c.fate != "drop")

    def restore(self) -> None:
        self._add(generated=False)
        for copy in self._copies:
            columns = [each for each in self._lost(copy) if not each.is_inherited]
            if rewritten := [c for c in columns if c.fate != "drop" or not c.generated]:
                self._rewrite(copy, rewritten)
        self._add(generated=True)
        for copy, column in self.retyped():
            for statement in column.storage:
                self._owners.run(self.owner_of[copy.name], statement)

    def _add(self, generated: bool) -> None:
        """Children first, so that a column of their own merges with their parent's."""
        for copy in reversed(self._copies):
            for column in self._lost(copy):
                if (
                    column.fate != "drop"
                    or not column.is_local
                    or bool(column.generated) != generated
                ):
                    continue
                # A domain might forbid the nulls with which a column begins.
                declared = "text" if column.is_domain and not generated else column.declared()
                if generated:
                    kind = "STORED" if column.generated == "s" else "VIRTUAL"
                    declared += f" GENERATED ALWAYS AS ({column.default}) {kind}"
                    self._result.objects.append(f"generated column {copy.name}.{column.name}")
                statement = f"ALTER TABLE {copy.name} ADD {column.name} {declared}"
                self._owners.run(self.owner_of[copy.name], statement)

    def _rewrite(self, root: Copy, columns: list[Column]) -> None:
        owner = self.owner_of[root.name]
        family = {root.name: owner, **dict(self._owners.query(FAMILY, root.name))}
        for name, each in family.items():
            self._owners.require(each, name)
        members = [copy for copy in self._copies if copy.name in family and copy.read]
        self._owners.run(owner, f"LOCK TABLE {root.name}")
        with unobstructed(self._owners, family, writes=False):
            changes = [self._change(root, column, members) for column in columns]
        self._owners.run(owner, f"ALTER TABLE {root.name} {', '.join(changes)}")

    def _change(self, root: Copy, column: Column, members: list[Copy]) -> str:
        change = f"ALTER {column.name} TYPE {column.declared()}"
        subject = f"{root.name}.{column.name}"
        if column.generated:
            self._result.objects.append(f"the type of the generated column {subject}")
            return change
        owner = self.owner_of[root.name]
        lookup = f"pg_temp.kept_{self._step.number}_{root.relation}_{column.number}"
        self._owners.run(owner, LOOKUP.format(map=lookup, type=column.type))
        if column.fate != "widen":
            strays = sum(self._match(owner, copy, column, lookup) for copy in members)
            if strays:
                self._result.left_out.append(
                    f"{counted(strays, 'value')} of {subject}: their rows have been deleted since,"
                    " or can no longer be told by their key"
                )
        values = f"SELECT count(*) FROM {lookup} WHERE num_nonnulls(value) = 1"
        count = counted(int(self._owners.run(owner, values, gives=True)), "value")
        if column.fate == "drop":
            self._result.data.append(f"column {subject}, with {count}")
            otherwise = f"({column.default or 'NULL'})::{column.type}"
            if not column.is_domain:
                otherwise = f"coalesce({column.name}, {otherwise})"
        else:
            otherwise, others = self._cast_back(root, column, lookup)
            parts = [f"{count} as they were"] * (column.fate == "retype")
            if others or not parts:
                since = " written since" * len(parts)
                parts.append(f"{counted(others, 'value')}{since} cast to that type")
            self._result.data.append(
                f"column {subject} as {column.type}, with {' and '.join(parts)}"
            )
        has, value = f"{lookup}_has(tableoid, ctid)", f"{lookup}_of(tableoid, ctid)"
        return f"{change} USING CASE WHEN {has} THEN {value} ELSE {otherwise} END"

    def _match(self, owner: str, copy: Copy, column: Column, lookup: str) -> int:
        """Gives the number of values whose row is not found."""
        read, reread = copy.read or [], copy.reread
        if column.name not in read:
            return 0
        shape = f"{lookup}_{copy.relation}"
        fields = [f"{name} {column.type if name == column.name else 'text'}" for name in read]
        shapes = [f"CREATE TYPE {shape} AS ({', '.join(fields)})"]
        sources = f"{source(self._step, copy, shape)} AS b"
        if reread is not None:
            shapes += [f"CREATE TYPE {shape}_a AS ({', '.join(f'{each} text' for each in reread)})"]
            sources += f" JOIN {source(self._step, copy, f'{shape}_a', True)} AS a USING (place)"
        side = "b" if reread is None else "a"
        key = [each.name for each in copy.columns if each.is_key]
        checked = [column.name] * (column.fate == "retype")
        statement = MATCH.format(
            kept_key=", ".join(f"({side}.kept).{name}" for name in key),
            key=", ".join(f"t.{name}" for name in key),
            left_as=", ".join(f"(a.kept).{name}" for name in checked),
            is_now=", ".join(f"t.{name}" for name in checked),
            name=column.name,
            sources=sources,
            table=copy.name,
            map=lookup,
        )
        self._owners.run(owner, ";".join(shapes))
        return int(self._owners.run(owner, statement, gives=True))

    def _cast_back(self, root: Copy, column: Column, lookup: str) -> tuple[str, int]:
        """For values with no older form: a cast that loses nothing of any, and their number."""
        owner, name = self.owner_of[root.name], column.name
        rest = (
            f"SELECT count(*) FROM {root.name} AS t WHERE num_nonnulls(t.{name}) = 1 AND NOT EXISTS"
            f" (SELECT FROM {lookup} AS m WHERE m.relation = t.tableoid AND m.address = t.ctid)"
        )
        count = int(self._owners.run(owner, rest, gives=True))
        if not count:
            return f"NULL::{column.type}", 0
        [(today,)] = self._owners.query(TYPE_TODAY, root.name, name)
        cause = "some would be rounded or cut"
        for route in ("", "::text"):
            cast = f"{name}{route}::{column.type}"
            differs = f'concat(ROW({cast}{route}::{today})) <> concat(ROW({name})) COLLATE "C"'
            check = rest.replace("count(*)", f"count(*) FILTER (WHERE {differs})", 1)
            try:
                if self._owners.run(owner, check, gives=True) == "0":
                    return cast, count
            except (psycopg.DataError, psycopg.IntegrityError, errors.CannotCoerce) as error:
                cause = error.diag.message_primary or cause
        raise RestoreError(
            "conflict",
            f"{root.name}.{name} has values from after the change that do not fit its old type"
            f" {column.type} ({cause}). Change or delete them first",
        )
