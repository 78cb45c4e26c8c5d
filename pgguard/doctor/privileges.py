"""Who holds which privilege on the application's tables, sequences and schemas."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Final

from pgguard.doctor.findings import IS_TABLE, RELATIONS, USER_SCHEMA, Connection, column
from pgguard.sql.facts import Name

PUBLIC: Final = "PUBLIC"
WHOLE: Final = ""  # in place of a column
WRITES: Final = ("INSERT", "UPDATE", "DELETE")

_TABLES: Final = f"""
    SELECT n.nspname, c.relname, format('%I.%I', n.nspname, c.relname),
        quote_ident(n.nspname), c.relowner::regrole::text, c.relkind = 'v', c.relispartition,
        EXISTS (SELECT FROM pg_inherits WHERE inhrelid = c.oid),
        EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND NOT tgisinternal
            AND NOT starts_with(tgname, 'pgguard')),
        ARRAY(
            SELECT d.refobjid::regclass::text FROM pg_attrdef a JOIN pg_depend d ON d.objid = a.oid
            JOIN pg_class s ON s.oid = d.refobjid AND s.relkind = 'S'
            WHERE a.adrelid = c.oid AND d.classid = 'pg_attrdef'::regclass
                AND d.refclassid = 'pg_class'::regclass),
        ARRAY(
            SELECT DISTINCT d.refobjid::regclass::text
            FROM pg_policy p JOIN pg_depend d ON d.objid = p.oid
            WHERE p.polrelid = c.oid AND d.classid = 'pg_policy'::regclass
                AND d.refclassid = 'pg_class'::regclass AND d.refobjid <> c.oid)
    FROM {RELATIONS} WHERE {USER_SCHEMA} AND {IS_TABLE} ORDER BY 1, 2
"""
_GRANTS: Final = f"""
    SELECT object, coalesce(quote_ident(r.rolname), 'PUBLIC'), privilege_type, part,
        grantor::regrole::text
    FROM (
        SELECT format('%I.%I', n.nspname, c.relname), '', coalesce(c.relacl,
            acldefault((CASE c.relkind WHEN 'S' THEN 's' ELSE 'r' END)::"char", c.relowner))
        FROM {RELATIONS} WHERE {USER_SCHEMA} AND ({IS_TABLE} OR c.relkind = 'S')
        UNION ALL
        SELECT format('%I.%I', n.nspname, c.relname), quote_ident(attname), attacl
        FROM {RELATIONS} JOIN pg_attribute ON attrelid = c.oid
        WHERE {USER_SCHEMA} AND attacl IS NOT NULL AND NOT attisdropped
        UNION ALL
        SELECT quote_ident(n.nspname), '', coalesce(n.nspacl, acldefault('n', n.nspowner))
        FROM pg_namespace n WHERE {USER_SCHEMA}
    ) source (object, part, acl), aclexplode(acl) LEFT JOIN pg_roles r ON r.oid = grantee
"""
_SCHEMAS: Final = f"SELECT quote_ident(nspname) FROM pg_namespace n WHERE {USER_SCHEMA} ORDER BY 1"
# Built-in roles that hold these on every table or sequence, and USAGE on every schema.
_EVERYWHERE: Final = {"pg_read_all_data": ("SELECT",), "pg_write_all_data": WRITES}


@dataclass(frozen=True)
class Table:
    """Or a view. All but `name` are quoted for SQL."""

    name: Name
    sql_name: str
    sql_schema: str
    owner: str
    is_view: bool
    is_partition: bool
    has_parent: bool
    has_triggers: bool
    sequences: list[str]  # that its defaults use
    policies_read: list[str]  # the other tables that its row policies read


@dataclass(frozen=True)
class Grant:
    privilege: str
    column: str
    grantor: str


def read_tables(connection: Connection) -> list[Table]:
    rows = connection.execute(_TABLES)
    return [Table(Name(schema, name), *facts) for schema, name, *facts in rows]


class Privileges:
    """Objects and roles go by their quoted names, a table's with its schema."""

    def __init__(self, connection: Connection) -> None:
        self.schemas: list[str] = column(connection, _SCHEMAS)
        self._grants: dict[tuple[str, str], list[Grant]] = defaultdict(list)
        for name, grantee, *grant in connection.execute(_GRANTS):
            self._grants[name, grantee].append(Grant(*grant))

    def grants(self, relation: str, roles: Iterable[str]) -> list[Grant]:
        found: list[Grant] = []
        for role in roles:
            found += self._grants.get((relation, role), ())
            found += [Grant(privilege, WHOLE, role) for privilege in _EVERYWHERE.get(role, ())]
        return found

    def held(self, relation: str, roles: Iterable[str]) -> dict[str, set[str]]:
        """Each privilege that any of them has, with its columns or with `WHOLE`."""
        found: dict[str, set[str]] = {}
        for grant in self.grants(relation, roles):
            found.setdefault(grant.privilege, set()).add(grant.column)
        return found

    def can_enter(self, schema: str, roles: Collection[str]) -> bool:
        return any(role in _EVERYWHERE for role in roles) or "USAGE" in self.held(schema, roles)

    def can_advance(self, sequence: str, roles: Iterable[str]) -> bool:
        return not self.held(sequence, roles).keys().isdisjoint(("USAGE", "UPDATE"))
