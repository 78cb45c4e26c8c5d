"""The steps that let the approver decide, undo and pause."""

from collections.abc import Iterator, Sequence
from typing import Final

from psycopg import sql

from pgguard.doctor.findings import RELATIONS, USER_SCHEMA
from pgguard.init import ledger
from pgguard.init.plan import Caveat, Item, Obstacle, Site, by_sql, count_of, quoted, some
from pgguard.init.tables import APPLICATION, MANAGED

TABLES_IN_A_GRANT: Final = 100

_CLOSED_SCHEMAS: Final = f"""
    SELECT DISTINCT quote_ident(n.nspname), has_schema_privilege(n.oid, 'USAGE WITH GRANT OPTION')
    FROM {RELATIONS}
    WHERE {APPLICATION} AND {MANAGED} AND NOT has_schema_privilege(%(approver)s, n.oid, 'USAGE')
    ORDER BY 1
"""
_TABLES_WHERE: Final = (
    f"SELECT c.oid::regclass::text FROM {RELATIONS}"
    f" WHERE {APPLICATION} AND {MANAGED} AND ({{}}) ORDER BY 1"
)
_CLOSED_SEQUENCES: Final = f"""
    SELECT c.oid::regclass::text FROM {RELATIONS} WHERE {USER_SCHEMA} AND {MANAGED}
        AND CASE WHEN c.relkind = 'S' THEN NOT (
            has_sequence_privilege(%(approver)s, c.oid, 'SELECT')
            AND has_sequence_privilege(%(approver)s, c.oid, 'UPDATE')
        ) END
    ORDER BY 1
"""
_NEEDS_OWNER: Final = """
    NOT pg_has_role(%(approver)s, c.relowner, 'USAGE') AND (c.relrowsecurity OR EXISTS (
        SELECT FROM pg_trigger t JOIN pg_proc p ON p.oid = tgfoid
        WHERE tgrelid = c.oid AND NOT tgisinternal
            AND p.pronamespace::regnamespace::text <> 'pgguard'
    ))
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
    tables = _tables_lacking(site, "SELECT")
    grants = _grants(site, "USAGE ON SCHEMA", [name for name, _ in schemas])
    if grants := grants + _grants(site, "SELECT ON", tables):
        summary = f"Let {approver} read {count_of(len(tables), 'more table')}, to judge requests."
        yield by_sql(site, summary, grants)


def let_undo(site: Site) -> Iterator[Item]:
    """An undo runs with its caller's own privileges."""
    if site.profile.read_only:
        return
    approver = quoted(site.approver)
    tables = _tables_lacking(site, "INSERT", "UPDATE", "DELETE")
    sequences = site.column(_CLOSED_SEQUENCES)
    grants = _grants(site, "INSERT, UPDATE, DELETE ON", tables)
    if grants := grants + _grants(site, "SELECT, UPDATE ON SEQUENCE", sequences):
        what = f"{count_of(len(tables), 'more table')} and {count_of(len(sequences), 'sequence')}"
        yield by_sql(site, f"Let {approver} change {what}, to undo work.", grants)
    if guarded := site.column(_TABLES_WHERE.format(_NEEDS_OWNER)):
        yield Caveat(
            f"Only an owner can undo work on {some(guarded)}, because of triggers or row security."
            f" Run such an undo as {quoted(site.admin)}."
        )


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


def _administers(member: str, role: str) -> str:
    return f"pg_has_role({member}, {role}, 'MEMBER WITH ADMIN OPTION')"


def _tables_lacking(site: Site, *privileges: str) -> list[str]:
    tests = [f"NOT has_table_privilege(%(approver)s, c.oid, '{each}')" for each in privileges]
    return site.column(_TABLES_WHERE.format(" OR ".join(tests)))


def _grants(site: Site, what: str, objects: Sequence[str]) -> list[str]:
    starts = range(0, len(objects), TABLES_IN_A_GRANT)
    lists = [", ".join(objects[start : start + TABLES_IN_A_GRANT]) for start in starts]
    return [f"GRANT {what} {each} TO {quoted(site.approver)}" for each in lists]
