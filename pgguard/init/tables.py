"""The application's tables, which are all but the system's, the ledger's and extensions' own."""

from dataclasses import dataclass
from typing import Final

from pgguard.doctor.findings import RELATIONS, USER_SCHEMA
from pgguard.init.plan import Site

APPLICATION: Final = f"""
    c.relkind IN ('r', 'p') AND {USER_SCHEMA} AND NOT EXISTS (
        SELECT FROM pg_depend WHERE (classid, objid, deptype) = (c.tableoid, c.oid, 'e')
    )
"""
# Postgres checks the schema too, whenever a table is named.
MANAGED: Final = "pg_has_role(c.relowner, 'USAGE') AND has_schema_privilege(n.oid, 'USAGE')"
_TABLES: Final = f"""
    SELECT c.oid, c.oid::regclass::text, quote_ident(n.nspname), c.relowner::regrole::text,
        c.relkind = 'r', pg_has_role(c.relowner, 'USAGE'), {MANAGED},
        has_any_column_privilege(%(agent)s, c.oid, 'INSERT, UPDATE')
            OR has_table_privilege(%(agent)s, c.oid, 'DELETE, TRUNCATE')
    FROM {RELATIONS} WHERE {APPLICATION} ORDER BY n.nspname, c.relname
"""


@dataclass(frozen=True)
class Table:
    """Its names are quoted for SQL."""

    oid: int
    name: str
    schema: str
    owner: str
    holds_rows: bool  # unlike a partitioned one
    is_owned: bool  # by the admin, or a role that it inherits from
    is_managed: bool  # and in a schema that the admin can use
    agent_writes: bool


def application_tables(site: Site) -> list[Table]:
    return [Table(*row) for row in site.rows(_TABLES)]
