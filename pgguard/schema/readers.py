"""Who may select from the ledger's tables.

pg_dump needs SELECT on every table, and no row security. The ledger keeps values of any table, so
only a role that can read all of those may have that. Members of pg_read_all_data need no grant:
row security on the ledger's tables is all that stops them, and it stops others' dumps too. So
it stays on unless a backup needs it off.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, Final

from psycopg import Connection, sql

from pgguard.schema.errors import LedgerError

# What pg_dump reads. It leaves out an extension's tables, unless they hold its configuration.
DUMPED: Final = """
    WITH dumped AS MATERIALIZED (
        SELECT c.oid, relkind, relrowsecurity
        FROM pg_class AS c JOIN pg_namespace AS n ON n.oid = relnamespace
        WHERE relkind IN ('r', 'p', 'S') AND nspname !~ '^pg_'
            AND nspname NOT IN ('information_schema', 'pgguard') AND NOT EXISTS (
                SELECT FROM pg_depend JOIN pg_extension AS e ON e.oid = refobjid
                WHERE (classid, objid, deptype) = (c.tableoid, c.oid, 'e')
                    AND c.oid <> ALL (coalesce(extconfig, '{}'))
            )
    ), others AS MATERIALIZED (
        SELECT r.* FROM pg_roles AS r, pg_class AS c
        WHERE c.oid = 'pgguard.ledger_version'::regclass
            AND rolname !~ '^pg_' AND NOT pg_has_role(r.oid, relowner, 'USAGE')
    )
"""
DUMPERS: Final = f"""
    {DUMPED}, able AS MATERIALIZED (
        SELECT * FROM others AS r
        WHERE NOT EXISTS (
            SELECT FROM dumped AS d WHERE NOT pgguard.reads_whole(r.oid, d.oid)
                -- A subscription's first copy reads as a dump does, but no sequence.
                AND NOT (rolreplication AND relkind = 'S')
        )
    )
    SELECT rolname, rolcanlogin, rolbypassrls, pg_has_role(oid, 'pg_read_all_data', 'USAGE'),
        pg_has_role(oid, 'pg_database_owner', 'USAGE'), EXISTS (SELECT FROM dumped),
        EXISTS (
            SELECT FROM dumped AS d WHERE relkind <> 'S' AND (
                has_any_column_privilege(r.oid, d.oid, 'INSERT, UPDATE')
                OR has_table_privilege(r.oid, d.oid, 'DELETE, TRUNCATE')
            )
        ),
        ARRAY(
            SELECT rolname::text FROM able AS a
            WHERE a.oid <> r.oid AND pg_has_role(r.oid, a.oid, 'USAGE')
        )
    FROM able AS r ORDER BY rolname
"""
# A table with row security, and the logins in pg_read_all_data from which some table hides rows.
HIDDEN: Final = f"""
    {DUMPED}, secured AS MATERIALIZED (
        SELECT oid FROM dumped WHERE relrowsecurity AND relkind = 'r'
    )
    SELECT (SELECT min(oid::regclass::text) FROM secured), ARRAY(
        SELECT rolname::text FROM others AS r
        WHERE rolcanlogin AND pg_has_role(oid, 'pg_read_all_data', 'MEMBER')
            AND EXISTS (SELECT FROM secured AS s WHERE NOT pgguard.reads_whole(r.oid, s.oid))
        ORDER BY 1
    )
"""
CURRENT: Final = """
    SELECT relrowsecurity, ARRAY(
        SELECT rolname::text FROM aclexplode(relacl) JOIN pg_roles ON pg_roles.oid = grantee
        GROUP BY rolname HAVING bool_and(privilege_type = 'SELECT')
    )
    FROM pg_class WHERE oid = to_regclass('pgguard.markers')
"""
EXPOSED: Final = """
    SELECT c.oid, min(reader::text) FROM pg_class AS c, pgguard.exposed_to(c.oid) AS reader
    WHERE c.oid = ANY (%s::oid[]) GROUP BY c.oid
"""
GRANT: Final = sql.SQL("""
    GRANT SELECT ON ALL TABLES IN SCHEMA pgguard TO {0};
    GRANT SELECT ON ALL SEQUENCES IN SCHEMA pgguard TO {0}
""")


@dataclass(frozen=True)
class Access:
    """How the ledger's tables are, or are to be."""

    row_security: bool
    grantees: Collection[str]
    notices: Collection[str] = ()


@dataclass(frozen=True)
class Dumper:
    """A role that could dump the database if it had no ledger."""

    name: str
    can_login: bool
    bypasses: bool
    reads_all_data: bool
    owns_database: bool
    has_tables: bool  # in an empty database, every role can read everything
    writes: bool
    inherits: list[str]

    def takes_backups(self, named: Collection[str]) -> bool:
        """Any other role that writes may be an agent, which the install gives nothing."""
        if self.name in named or self.owns_database or self.reads_all_data:
            return True
        return self.has_tables and not self.writes


def current(connection: Connection[Any]) -> Access | None:
    """Before the install creates anything, since default privileges are nobody's choice."""
    row = connection.execute(CURRENT).fetchone()
    return Access(*row) if row else None


def choose(
    connection: Connection[Any], before: Access | None, named: Collection[str], private: bool
) -> Access:
    """Keep every backup working that can be, and refuse to break one unless `private`."""
    dumpers = [Dumper(*row) for row in connection.execute(DUMPERS)]
    if unable := set(named) - {each.name for each in dumpers}:
        raise LedgerError(
            f"nothing was changed: --backup-role names {_listed(unable)}, but it must be a role"
            " that can read every table and sequence in full, and that does not own the ledger"
        )
    named = {*named, *(before.grantees if before else ())}
    backups = [each for each in dumpers if each.takes_backups(named)]
    stopped = [each.name for each in backups if not each.bypasses]
    [(secured_table, blind)] = connection.execute(HIDDEN)

    row_security = bool(blind or not stopped)
    notices = []
    if blind and stopped:
        conflict = (
            f"pg_dump as {_listed(stopped)} cannot read a ledger that has row security. Without"
            f" it, {_listed(blind)} could use pg_read_all_data to read values there that row"
            f" security hides in tables such as {secured_table}. Give the role that takes backups"
            f" BYPASSRLS, or take {_listed(blind)} out of pg_read_all_data, and install again."
        )
        if not (private or (before and before.row_security)):
            raise LedgerError(
                f"nothing was changed, because the install would break backups. {conflict}"
                " Or pass --private, and take backups as the ledger's owner."
            )
        notices.append(conflict)

    granted = {each.name for each in backups if each.bypasses or not row_security}
    served = {each.name for each in dumpers if granted & {each.name, *each.inherits}}
    writers = [
        each.name
        for each in dumpers
        if each.can_login and each.has_tables and each.name not in {*served, *stopped}
    ]
    if writers and before is None:
        notices.append(
            f"pg_dump as {_listed(writers)} cannot read the ledger: a role that writes may be an"
            " agent. If one takes your backups, install again with --backup-role ROLE."
        )
    # A grant keeps a role from being dropped, so a member of a group gets none of its own.
    grantees = [
        each.name
        for each in backups
        if each.name in granted and not each.reads_all_data and not granted & {*each.inherits}
    ]
    return Access(row_security, grantees, notices)


def grant(connection: Connection[Any], access: Access) -> None:
    for role in access.grantees:
        connection.execute(GRANT.format(sql.Identifier(role)))


def exposed(connection: Connection[Any], tables: Iterable[int]) -> dict[int, str]:
    """For each of these tables, a role that can read the ledger and not the table, if any."""
    [(installed,)] = connection.execute("SELECT to_regproc('pgguard.exposed_to') IS NOT NULL")
    return dict(connection.execute(EXPOSED, [list(tables)]).fetchall()) if installed else {}


def _listed(roles: Iterable[str]) -> str:
    return ", ".join(f'"{role}"' for role in sorted(roles))
