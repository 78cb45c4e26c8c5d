"""The steps that let the approver decide, pause and restore."""

from collections.abc import Iterator, Sequence
from typing import Final

from psycopg import sql

from pgguard.doctor.findings import RELATIONS
from pgguard.init import ledger
from pgguard.init.plan import Caveat, Item, Obstacle, Site, by_sql, count_of, quoted
from pgguard.init.tables import APPLICATION, MANAGED

TABLES_IN_A_GRANT: Final = 100

_CLOSED_SCHEMAS: Final = f"""
    SELECT DISTINCT quote_ident(n.nspname), has_schema_privilege(n.oid, 'USAGE WITH GRANT OPTION')
    FROM {RELATIONS}
    WHERE {APPLICATION} AND {MANAGED} AND NOT has_schema_privilege(%(approver)s, n.oid, 'USAGE')
    ORDER BY 1
"""
_UNREADABLE: Final = f"""
    SELECT c.oid::regclass::text FROM {RELATIONS}
    WHERE {APPLICATION} AND {MANAGED} AND NOT has_table_privilege(%(approver)s, c.oid, 'SELECT')
    ORDER BY 1
"""
# The agent, and the owners that it can act as: those whose tables it can drop.
_OWNERS: Final = f"""
    SELECT rolname, {{can_grant}} FROM pg_roles r
    WHERE pg_has_role(%(agent)s, r.oid, 'MEMBER')
        AND (rolname = %(agent)s
            OR r.oid IN (SELECT c.relowner FROM {RELATIONS} WHERE {APPLICATION}))
        AND NOT (pg_has_role(%(approver)s, r.oid, 'USAGE')
            AND pg_has_role(%(approver)s, r.oid, '{{becomes}}'))
    ORDER BY 1
"""
_ATTRIBUTES: Final = (
    "SELECT rolsuper, rolcreaterole, rolcanlogin, rolinherit FROM pg_roles WHERE rolname = {}"
)


def let_decide(site: Site) -> Iterator[Item]:
    listed = "EXISTS (SELECT FROM pgguard.approvers WHERE name = %(approver)s)"
    if not (ledger.is_current(site) and site.holds(listed)):
        name = sql.Literal(site.approver).as_string()
        insert = (
            f"INSERT INTO pgguard.approvers VALUES ({name}, session_user, now())"
            " ON CONFLICT DO NOTHING"
        )
        yield by_sql(site, f"Make {quoted(site.approver)} an approver.", [insert])


def let_read(site: Site) -> Iterator[Item]:
    """A request hides the values that its reader has no privilege on."""
    if site.profile.read_only:
        return
    approver = quoted(site.approver)
    schemas = site.rows(_CLOSED_SCHEMAS)
    for schema in [name for name, can_grant in schemas if not can_grant]:
        yield Obstacle(
            f"Have the schema's owner run: GRANT USAGE ON SCHEMA {schema} TO {approver};"
        )
    tables = site.column(_UNREADABLE)
    grants = _grants(site, "USAGE ON SCHEMA", [name for name, _ in schemas])
    if grants := grants + _grants(site, "SELECT ON", tables):
        summary = f"Let {approver} read {count_of(len(tables), 'more table')}, to judge requests."
        yield by_sql(site, summary, grants)


def let_pause(site: Site) -> Iterator[Item]:
    """Pausing is ALTER ROLE ... NOLOGIN, and then ending the role's sessions."""
    approver, agent, me = quoted(site.approver), quoted(site.agent), quoted(site.admin)
    [(is_super, creates_roles, can_login, inherits)] = site.rows(_ATTRIBUTES.format("%(approver)s"))
    [(admin_is_super, admin_creates_roles, _, _)] = site.rows(_ATTRIBUTES.format("current_user"))
    if is_super:
        return
    by_admin_option = site.connection.info.server_version >= 160000
    # Inheriting from the agent lets it end that role's sessions, and nobody else's.
    can_end = site.holds(
        "pg_has_role(%(approver)s, %(agent)s, 'USAGE')"
        " OR pg_has_role(%(approver)s, 'pg_signal_backend', 'USAGE')"
    )
    needed: dict[str, str] = {}  # each statement, and the role that it changes
    if not creates_roles and can_login:
        needed[f"ALTER ROLE {approver} CREATEROLE"] = "%(approver)s"
    if by_admin_option:
        if not (can_end and site.holds(_administers("%(approver)s", "%(agent)s"))):
            grant = f"GRANT {agent} TO {approver} WITH ADMIN TRUE, INHERIT TRUE, SET FALSE"
            needed[grant] = "%(agent)s"
    elif not can_end:
        needed[f"GRANT {agent} TO {approver}"] = "%(agent)s"

    if not can_login:
        yield Caveat(
            f"{approver} is a group, and CREATEROLE is not inherited. A member needs it to pause an"
            " agent: ALTER ROLE ... CREATEROLE;"
        )
    if not needed:
        return
    script = "; ".join(needed) + ";"
    if not (admin_is_super or admin_creates_roles):
        yield Obstacle(
            f"To let {approver} pause the agent, this needs: ALTER ROLE {me} CREATEROLE;"
        )
    elif by_admin_option and not all(
        site.holds(_administers("current_user", role)) for role in needed.values()
    ):
        yield Caveat(
            f"{approver} cannot pause the agent yet: Postgres lets {me} change only roles on which"
            f" it has ADMIN OPTION. Have their creator or a superuser run: {script}"
        )
    elif not by_admin_option and not (can_end or inherits):
        yield Caveat(f"{approver} cannot pause the agent while it is NOINHERIT.")
    else:
        reach = (
            " On this version of Postgres, CREATEROLE can join or alter any role but a superuser."
            if not by_admin_option and not creates_roles and can_login
            else ""
        )
        yield by_sql(site, f"Let {approver} pause the agent: {script}{reach}", list(needed))


def let_restore(site: Site) -> Iterator[Item]:
    """A restore acts as each object's owner. An undo does so through the ledger."""
    if "ddl" not in site.profile.allow:
        return
    approver = quoted(site.approver)
    if site.connection.info.server_version >= 160000:
        query = _OWNERS.format(can_grant=_administers("current_user", "r.oid"), becomes="SET")
        options = " WITH INHERIT TRUE, SET TRUE"
    else:
        can_grant = "(SELECT rolcreaterole OR rolsuper FROM pg_roles WHERE rolname = current_user)"
        query, options = _OWNERS.format(can_grant=can_grant, becomes="MEMBER"), ""
    for owner, is_grantable in site.rows(query):
        grant = f"GRANT {quoted(owner)} TO {approver}{options}"
        if is_grantable:
            yield by_sql(site, f"Let {approver} restore what the agent drops: {grant};", [grant])
        else:
            yield Caveat(
                f"{approver} cannot restore what {quoted(owner)} owns, a role that"
                f" {quoted(site.admin)} cannot give. Have its creator or a superuser run: {grant};"
            )


def _administers(member: str, role: str) -> str:
    return f"pg_has_role({member}, {role}, 'MEMBER WITH ADMIN OPTION')"


def _grants(site: Site, what: str, objects: Sequence[str]) -> list[str]:
    starts = range(0, len(objects), TABLES_IN_A_GRANT)
    lists = [", ".join(objects[start : start + TABLES_IN_A_GRANT]) for start in starts]
    return [f"GRANT {what} {each} TO {quoted(site.approver)}" for each in lists]
