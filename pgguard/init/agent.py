"""The steps that look at the agent's role. None changes it."""

from collections.abc import Iterator
from typing import Final

from pgguard.doctor.findings import RELATIONS, USER_SCHEMA
from pgguard.init import ledger
from pgguard.init.plan import Caveat, Item, Obstacle, Site, quoted, some
from pgguard.init.tables import APPLICATION

_REACHED: Final = "SELECT FROM pg_roles WHERE pg_has_role(%(agent)s, oid, 'MEMBER')"
_LEDGER_OWNER: Final = """
    coalesce((SELECT nspowner FROM pg_namespace WHERE nspname = 'pgguard'),
        (SELECT oid FROM pg_roles WHERE rolname = current_user))
"""
_APPROVING: Final = """
    SELECT quote_ident(name) FROM pgguard.approvers JOIN pg_roles ON rolname = name
    WHERE name <> %(approver)s AND pg_has_role(%(agent)s, oid, 'MEMBER')
"""
_SCHEMAS: Final = f"""
    SELECT quote_ident(n.nspname), has_schema_privilege(%(agent)s, n.oid, 'USAGE'),
        has_schema_privilege(%(agent)s, n.oid, 'CREATE'),
        bool_or(has_any_column_privilege(%(agent)s, c.oid, 'SELECT')),
        bool_or(has_any_column_privilege(%(agent)s, c.oid, 'INSERT, UPDATE')
            OR has_table_privilege(%(agent)s, c.oid, 'DELETE')),
        bool_or(pg_has_role(%(agent)s, c.relowner, 'USAGE'))
    FROM {RELATIONS} WHERE {APPLICATION} GROUP BY n.oid, n.nspname ORDER BY 1
"""
_SEQUENCES: Final = f"""
    SELECT DISTINCT s.oid::regclass::text
    FROM {RELATIONS} JOIN pg_attrdef a ON a.adrelid = c.oid
    JOIN pg_depend d ON (d.classid, d.objid, d.refclassid) = (a.tableoid, a.oid, c.tableoid)
    JOIN pg_class s ON s.oid = d.refobjid
    WHERE {USER_SCHEMA} AND has_any_column_privilege(%(agent)s, c.oid, 'INSERT')
        AND CASE WHEN s.relkind = 'S'
            THEN NOT has_sequence_privilege(%(agent)s, s.oid, 'USAGE, UPDATE') END
    ORDER BY 1
"""


def keep_apart(site: Site) -> Iterator[Item]:
    """An agent that can become the ledger's owner, or an approver, could approve its own work."""
    agent = quoted(site.agent)
    if site.holds(f"EXISTS ({_REACHED} AND rolsuper)"):
        yield Obstacle(f"{agent} is or can become a superuser. Give the agent a role of its own.")
        return
    if site.connection.info.server_version < 160000:
        if site.holds(f"EXISTS ({_REACHED} AND rolcreaterole)"):
            yield Obstacle(f"{agent} has or can reach CREATEROLE, and so any role: take that away.")
    if site.holds(f"pg_has_role(%(agent)s, {_LEDGER_OWNER}, 'MEMBER')"):
        [owner] = site.column(f"SELECT ({_LEDGER_OWNER})::regrole::text")
        yield Obstacle(
            f"{agent} is or can become {owner}, which would own the ledger. Connect as a role that"
            " no agent is a member of."
        )
    approving = site.column(_APPROVING) if ledger.is_current(site) else []
    if site.holds("pg_has_role(%(agent)s, %(approver)s, 'MEMBER')"):
        approving.append(quoted(site.approver))
    if approving:
        yield Obstacle(
            f"{agent} is or can become the approver {some(approving)}. Keep the two roles apart."
        )


def name_missing_privileges(site: Site) -> Iterator[Item]:
    """What the agent may reach is the operator's choice, so this only names where it cannot."""
    agent, database = quoted(site.agent), quoted(site.connection.info.dbname)
    if site.holds("NOT rolcanlogin FROM pg_roles WHERE rolname = %(agent)s"):
        yield Caveat(f"{agent} cannot log in. Unless it is paused: ALTER ROLE {agent} LOGIN;")
    if site.holds("NOT has_database_privilege(%(agent)s, current_database(), 'CONNECT')"):
        yield Caveat(f"{agent} cannot connect: GRANT CONNECT ON DATABASE {database} TO {agent};")

    schemas = site.rows(_SCHEMAS)
    writes, alters = not site.profile.read_only, "ddl" in site.profile.allow
    for lack, privilege, names in (
        ("cannot use", "USAGE ON SCHEMA", [s for s, uses, *_ in schemas if not uses]),
        (
            "can read no table in",
            "SELECT ON ALL TABLES IN SCHEMA",
            [s for s, uses, _, reads, *_ in schemas if uses and not reads],
        ),
        (
            "can change no table in",
            "INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA",
            [s for s, uses, *_, changes, _ in schemas if uses and writes and not changes],
        ),
        (
            "cannot create in",
            "CREATE ON SCHEMA",
            [s for s, uses, creates, *_ in schemas if uses and alters and not creates],
        ),
        ("cannot take ids from", "USAGE ON SEQUENCE", site.column(_SEQUENCES) if writes else []),
    ):
        if names:
            yield Caveat(
                f"{agent} {lack} {some(names)}. If it should, run the like of:"
                f" GRANT {privilege} {names[0]} TO {agent};"
            )
    if unowned := [schema for schema, *_, owns in schemas if alters and not owns]:
        yield Caveat(f"{agent} owns no table in {some(unowned)}, so it can alter none there.")
