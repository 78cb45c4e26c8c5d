"""Partitions and children that give the role more than their parent does.

A statement that names a child meets only the child's privileges and row policies.
"""

from typing import Final

from pgguard.doctor.findings import Ailment, Grade

CHILD_MORE_OPEN: Final = Ailment(
    Grade.CRITICAL,
    "child_more_open",
    "Naming these partitions or children gets the role past a parent's privileges or row policies.",
    "REVOKE ALL on each FROM PUBLIC, {role} and its groups. Work through the parent needs none.",
)


def _may(table: str, test: str) -> str:
    return (
        f"EXISTS (SELECT FROM me WHERE has_schema_privilege(me.oid, {table}.relnamespace, 'USAGE') "
        f"AND {test})"
    )


def _only_on_child(function: str, arguments: str) -> str:
    child, parent = (
        _may(table, f"{function}(me.oid, {table}.oid, {arguments})")
        for table in ("child", "parent")
    )
    return f"({child} AND NOT {parent})"


def _is_filtered(table: str) -> str:
    return (
        f"({table}.relrowsecurity AND NOT me.rolbypassrls AND ({table}.relforcerowsecurity "
        f"OR NOT pg_has_role(me.oid, {table}.relowner, 'USAGE')))"
    )


def _policies(table: str, kind: str) -> str:
    """Those that apply to `me`, as texts that are the same for the same policy on two tables."""
    return f"""ARRAY(
        SELECT replace(
            ROW(polcmd, pg_get_expr(polqual, polrelid), pg_get_expr(polwithcheck, polrelid))::text,
            quote_ident({table}.relname) || '.', '')
        FROM pg_policy WHERE polrelid = {table}.oid AND {kind} AND EXISTS (
            SELECT FROM unnest(polroles) named
            WHERE CASE named WHEN 0 THEN true ELSE pg_has_role(me.oid, named, 'USAGE') END))"""


_REACHES_ROWS: Final = (
    "(has_any_column_privilege(me.oid, child.oid, 'SELECT, INSERT, UPDATE') "
    "OR has_table_privilege(me.oid, child.oid, 'DELETE'))"
)
_IS_AS_STRICT: Final = f"""({_is_filtered("child")} AND (
    {_policies("child", "polpermissive")} = '{{}}'
    OR {_policies("child", "polpermissive")} <@ {_policies("parent", "polpermissive")}
        AND {_policies("parent", "NOT polpermissive")} <@ {_policies("child", "NOT polpermissive")}
    ))"""

# It follows REACH, which defines `me`.
CHILD_QUERY: Final = f""",
    family (ancestor, descendant) AS (
        SELECT inhparent, inhrelid FROM pg_inherits
        UNION SELECT ancestor, inhrelid FROM family JOIN pg_inherits ON inhparent = descendant)
    SELECT child.oid::regclass::text
    FROM family JOIN pg_class parent ON parent.oid = ancestor
        JOIN pg_class child ON child.oid = descendant
    WHERE child.relkind IN ('r', 'p', 'f') AND child.relpersistence <> 't' AND (
        EXISTS (SELECT FROM unnest(ARRAY['DELETE', 'TRUNCATE']) privilege
            WHERE {_only_on_child("has_table_privilege", "privilege")})
        OR EXISTS (SELECT FROM unnest(ARRAY['SELECT', 'INSERT', 'UPDATE']) privilege, pg_attribute
            WHERE attrelid = parent.oid AND attnum > 0 AND CASE WHEN attisdropped THEN false
                ELSE {_only_on_child("has_column_privilege", "attname::text, privilege")} END)
        OR {_may("child", f"{_REACHES_ROWS} AND {_is_filtered('parent')} AND NOT {_IS_AS_STRICT}")})
"""
