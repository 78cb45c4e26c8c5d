"""The GRANT and REVOKE statements that bring a role's privileges into line with its profile."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Final

from pgguard.doctor.findings import IS_TABLE, RELATIONS, USER_SCHEMA, Connection
from pgguard.policy.decide.name_rules import NameRules
from pgguard.policy.file.model import Profile
from pgguard.sql.facts import Name

PUBLIC: Final = "PUBLIC"
_WRITES: Final = ("INSERT", "UPDATE", "DELETE")
_JUDGED: Final = ("SELECT", *_WRITES, "TRUNCATE")
_EVERYWHERE: Final = {"pg_read_all_data": {"SELECT"}, "pg_write_all_data": set(_WRITES)}

_ROLE: Final = "SELECT oid, quote_ident(rolname) FROM pg_roles WHERE rolname = %s"
# Each role that it can become, by the direct membership that leads there.
_REACH: Final = """
    SELECT quote_ident(reached.rolname), quote_ident(direct.rolname), reached.rolsuper
    FROM pg_roles reached, pg_roles direct
    WHERE pg_has_role(direct.oid, reached.oid, 'MEMBER')
        AND direct.oid IN (SELECT roleid FROM pg_auth_members WHERE member = %(role)s)
    UNION SELECT quote_ident(rolname), quote_ident(rolname), rolsuper
    FROM pg_roles WHERE oid = %(role)s
"""
_TABLES: Final = f"""
    SELECT n.nspname, c.relname, format('%%I.%%I', n.nspname, c.relname), quote_ident(n.nspname),
        c.relowner = %(role)s,
        EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND NOT tgisinternal
            AND NOT starts_with(tgname, 'pgguard')),
        ARRAY(
            SELECT ARRAY[coalesce(quote_ident(rolname), 'PUBLIC'), privilege_type, source.is_whole]
            FROM (
                SELECT coalesce(c.relacl, acldefault('r', c.relowner)), 'table'
                UNION ALL SELECT attacl, '' FROM pg_attribute
                WHERE attrelid = c.oid AND attacl IS NOT NULL AND NOT attisdropped
            ) source (acl, is_whole), aclexplode(acl) LEFT JOIN pg_roles r ON r.oid = grantee),
        ARRAY(
            SELECT d.refobjid::regclass::text FROM pg_attrdef a JOIN pg_depend d ON d.objid = a.oid
            JOIN pg_class s ON s.oid = d.refobjid AND s.relkind = 'S'
            WHERE a.adrelid = c.oid AND d.classid = 'pg_attrdef'::regclass
                AND d.refclassid = 'pg_class'::regclass)
    FROM {RELATIONS} WHERE {USER_SCHEMA} AND {IS_TABLE} ORDER BY 1, 2
"""


class GrantsError(Exception):
    """The message is for the user."""


@dataclass
class Script:
    """Statements and notes, each under its own heading."""

    memberships: list[str] = field(default_factory=list)
    revokes: list[str] = field(default_factory=list)
    grants: list[str] = field(default_factory=list)
    from_public: list[str] = field(default_factory=list)  # these reach other roles too
    notes: list[str] = field(default_factory=list)


@dataclass
class _Table:
    sql_name: str
    sql_schema: str
    is_owned: bool
    has_triggers: bool
    sequences: list[str]
    permitted: set[str]
    held: dict[str, set[str]]  # by grantee, on the table or on any column
    held_whole: dict[str, set[str]]


def align(connection: Connection, user: str, profile: Profile) -> Script:
    connection.read_only = True
    connection.execute("SET LOCAL search_path = pg_catalog, pg_temp; SET LOCAL jit = off")
    connection.execute("SET LOCAL statement_timeout = '60s'")
    found = connection.execute(_ROLE, [user]).fetchone()
    if found is None:
        raise GrantsError(f"the server has no role {user!r}")
    oid, role = found
    reach = connection.execute(_REACH, {"role": oid}).fetchall()
    if any(is_superuser and name == role for name, _, is_superuser in reach):
        raise GrantsError(f"{role} is a superuser, whom no privilege limits: use another role")
    tables = [_table(profile, *row) for row in connection.execute(_TABLES, {"role": oid})]

    script = Script()
    too_wide = {
        direct
        for name, direct, is_superuser in reach
        if name != role
        and (is_superuser or any(each.held[name] - each.permitted for each in tables))
    }
    script.memberships = [f"REVOKE {group} FROM {role};" for group in sorted(too_wide)]
    before = {PUBLIC, *(name for name, _, _ in reach)}
    kept = {name for name, direct, _ in reach if direct not in too_wide}
    schemas: dict[str, None] = {}
    for table in tables:
        for grantee, statements in (role, script.revokes), (PUBLIC, script.from_public):
            if excess := table.held[grantee] - table.permitted:
                statements.append(f"REVOKE {_list(excess)} ON {table.sql_name} FROM {grantee};")
        if missing := _missing(table, profile, before, kept):
            schemas[table.sql_schema] = None
            script.grants.append(f"GRANT {_list(missing)} ON {table.sql_name} TO {role};")
            for sequence in table.sequences if "INSERT" in missing else ():
                script.grants.append(f"GRANT USAGE ON SEQUENCE {sequence} TO {role};")
    script.grants[:0] = [f"GRANT USAGE ON SCHEMA {schema} TO {role};" for schema in schemas]
    script.notes = _notes(script, tables)
    return script


def _table(
    profile: Profile,
    schema: str,
    name: str,
    sql_name: str,
    sql_schema: str,
    is_owned: bool,
    has_triggers: bool,
    acl: list[list[str]],
    sequences: list[str],
) -> _Table:
    rules = NameRules(profile)
    permitted = set()
    if rules.permits_table(Name(schema, name), changed=False):
        permitted.add("SELECT")
        if "write" in profile.allow and rules.permits_table(Name(schema, name), changed=True):
            permitted |= {*_WRITES, *["TRUNCATE"] * ("ddl" in profile.allow)}
    held = defaultdict(set, {role: set(each) for role, each in _EVERYWHERE.items()})
    held_whole = defaultdict(set, {role: set(each) for role, each in _EVERYWHERE.items()})
    for grantee, privilege, is_whole in acl:
        if privilege in _JUDGED:
            held[grantee].add(privilege)
            held_whole[grantee] |= {privilege} if is_whole else set()
    return _Table(
        sql_name, sql_schema, is_owned, has_triggers, sequences, permitted, held, held_whole
    )


def _missing(table: _Table, profile: Profile, before: set[str], kept: set[str]) -> set[str]:
    """What the profile lists, or else what the role had. A grant on columns is never widened."""
    had = set().union(*(table.held[name] for name in before))
    had_whole = set().union(*(table.held_whole[name] for name in before))
    wanted = set(had_whole)
    if profile.tables:
        wanted |= {"SELECT", *_WRITES} - had
    return (wanted & table.permitted).difference(*(table.held[name] for name in (PUBLIC, *kept)))


def _notes(script: Script, tables: list[_Table]) -> list[str]:
    notes = []
    if script.memberships:
        notes.append("A membership may also carry functions, schemas and row security policies.")
    if owned := sum(table.is_owned for table in tables):
        notes.append(
            f"The role owns {owned} of the tables, and can grant itself anything on them. Unless "
            "it runs migrations, use REASSIGN OWNED, and run this command again."
        )
    firing = [t.sql_name for t in tables if t.has_triggers and "INSERT" in t.permitted]
    if firing and (script.revokes or script.memberships or script.from_public):
        notes.append(
            "A trigger runs with the role's privileges, unless it is SECURITY DEFINER. See that "
            f"those on these tables need none that is revoked: {', '.join(firing[:20])}."
        )
    return notes


def _list(privileges: set[str]) -> str:
    return ", ".join(each for each in _JUDGED if each in privileges)
