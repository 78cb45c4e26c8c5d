"""Puts back the rows of dropped and truncated tables. They never leave the server."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Final

from pgguard.restore.model import Copy, RestoreError, Step
from pgguard.restore.owners import Owners

# What would act on the rows a second time, or hide some: each as how to stop it, and to resume it.
OBSTACLES: Final = """
    SELECT format('DISABLE %%s %%I', what, name), format('ENABLE %%s %%s %%I',
        CASE state WHEN 'A' THEN 'ALWAYS' WHEN 'R' THEN 'REPLICA' END, what, name)
    FROM (
        SELECT 'TRIGGER', tgname, tgenabled, tgrelid FROM pg_trigger WHERE NOT tgisinternal
            OR tgparentid <> 0 AND tgconstraint = 0
        UNION ALL SELECT 'RULE', rulename, ev_enabled, ev_class FROM pg_rewrite
    ) AS each (what, name, state, host)
    WHERE host = %s::regclass AND state <> 'D' AND %s
    UNION ALL
    SELECT 'NO FORCE ROW LEVEL SECURITY', 'FORCE ROW LEVEL SECURITY' FROM pg_class
    WHERE oid = %s::regclass AND relforcerowsecurity
"""
# The kept rows may be the very ones that break these.
NOT_VALID: Final = """
    SELECT pg_get_userbyid(relowner), format('ALTER TABLE %%s DROP CONSTRAINT %%I', host, conname),
        format('ALTER TABLE %%1$s ADD CONSTRAINT %%2$I %%3$s;'
            ' COMMENT ON CONSTRAINT %%2$I ON %%1$s IS %%4$L',
            host, conname, pg_get_constraintdef(k.oid), obj_description(k.oid, 'pg_constraint'))
    FROM pg_constraint AS k JOIN pg_class AS c ON c.oid = conrelid,
        concat(conrelid::regclass) AS host
    WHERE NOT convalidated AND conislocal AND conparentid = 0 AND conrelid IN (
        SELECT unnest(pgguard.kept_ancestors(each) || each::oid)
        FROM unnest(%s::text[]::regclass[]) AS each)
"""
TODAY: Final = """
    SELECT c.oid::regclass::text, pg_get_userbyid(relowner), ARRAY(
        SELECT quote_ident(attname) FROM pg_attribute
        WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped)
    FROM pg_class AS c JOIN pg_namespace AS n ON n.oid = relnamespace
    WHERE relkind IN ('r', 'p')
        AND (c.oid = %s::oid OR ARRAY[nspname, relname] = parse_ident(%s)::name[])
    ORDER BY c.oid = %s::oid DESC LIMIT 1
"""


def find_table(owners: Owners, step: Step, copy: Copy) -> tuple[str, list[str]]:
    """The owner and columns of a table that outlived the statement."""
    oid = copy.relation if step.has_same_oids else 0
    found = owners.query(TODAY, oid, copy.name, oid)
    if not found:
        raise RestoreError(
            "conflict",
            f"{copy.name} has been dropped since. If that has a receipt, restore it first",
        )
    [(name, owner, columns)] = found
    if name != copy.name:
        raise RestoreError(
            "conflict", f"{copy.name} has been renamed to {name} since. Give it its old name first"
        )
    owners.require(owner, copy.name)
    return owner, columns


@contextmanager
def unobstructed(owners: Owners, tables: dict[str, str], writes: bool) -> Iterator[None]:
    """`tables` has each one's owner. A failure rolls the whole restore back, and these with it."""
    found = [
        (owner, f"ALTER TABLE ONLY {name} {stop}", f"ALTER TABLE ONLY {name} {resume}")
        for name, owner in tables.items()
        for stop, resume in owners.query(OBSTACLES, name, writes, name)
    ]
    found += owners.query(NOT_VALID, list(tables)) if writes else []
    for owner, stop, _ in found:
        owners.require(owner, "a parent table")
        owners.run(owner, stop)
    yield
    for owner, _, resume in found:
        owners.run(owner, resume)


def source(step: Step, copy: Copy, shape: str, is_after: bool = False) -> str:
    """A FROM item with each row's `place`, and the `kept` row as the composite type `shape`."""
    return (
        f"(SELECT place, image::{shape} AS kept"
        f" FROM pgguard.restore_rows({step.number}, {copy.relation}, {is_after}) OFFSET 0)"
    )


def insert(owners: Owners, step: Step, copies: Sequence[Copy]) -> None:
    """One statement fills all the tables of an owner, so that foreign keys among them hold."""
    tables = {}
    for copy in copies:
        tables[copy.name], columns = find_table(owners, step, copy)
        if missing := [each.name for each in copy.columns if each.name not in columns]:
            raise RestoreError("conflict", f"{copy.name} no longer has the column {missing[0]}")
    ordered = sorted(copies, key=lambda copy: _rank(owners, copy, tables))
    with unobstructed(owners, tables, writes=True):
        for owner, group in groupby(ordered, lambda copy: tables[copy.name]):
            shapes, inserts = zip(*[_insert(step, copy) for copy in group], strict=True)
            parts = ", ".join(f"i{place} AS ({each})" for place, each in enumerate(inserts))
            owners.run(owner, ";".join([*shapes, f"WITH {parts} SELECT"]))


def _rank(owners: Owners, copy: Copy, tables: dict[str, str]) -> tuple[int, str]:
    """An owner whose tables refer to another's goes later."""
    owner = tables[copy.name]
    if len(set(tables.values())) == 1:
        return 0, owner
    [(references,)] = owners.query(
        "SELECT count(*) FROM pg_constraint WHERE conrelid = ANY (%s::text[]::regclass[])"
        " AND confrelid = ANY (%s::text[]::regclass[])",
        [name for name, each in tables.items() if each == owner],
        [name for name, each in tables.items() if each != owner],
    )
    return references, owner


def _insert(step: Step, copy: Copy) -> tuple[str, str]:
    shape = f"pg_temp.kept_{step.number}_{copy.relation}"
    fields = [f"{c.name} {'text' if c.generated else c.type}" for c in copy.columns]
    names = [each.name for each in copy.columns if not each.generated]
    targets = f"({', '.join(names)}) OVERRIDING SYSTEM VALUE" if names else ""
    values = ", ".join(f"(kept).{name}" for name in names)
    return (
        f"CREATE TYPE {shape} AS ({', '.join(fields)})",
        f"INSERT INTO {copy.name} {targets} SELECT {values} FROM {source(step, copy, shape)} AS k",
    )
