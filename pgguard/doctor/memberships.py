"""Which roles a role belongs to, and which of those decide what rows it sees."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Final

from pgguard.doctor.findings import FUNCTIONS, RELATIONS, USER_SCHEMA, Connection, column

# Before Postgres 16 a grant has no inherit_option, and any admin's REVOKE removes it.
_EDGES: Final = """
    SELECT quote_ident(r.rolname), m.roleid::regrole::text,
        coalesce((to_jsonb(m) ->> 'inherit_option')::bool, r.rolinherit),
        CASE WHEN to_jsonb(m) ? 'inherit_option' THEN m.grantor::regrole::text ELSE '' END
    FROM pg_auth_members m JOIN pg_roles r ON r.oid = m.member
    UNION ALL
    SELECT quote_ident(r.rolname), 'pg_database_owner',
        r.rolinherit OR current_setting('server_version_num')::int >= 160000, NULL
    FROM pg_database d JOIN pg_roles r ON r.oid = d.datdba WHERE datname = current_database()
"""
# A membership holds in every database, and pg_shdepend knows the policies of them all.
_BOUND: Final = """
    SELECT refobjid::regrole::text, format('a row policy in the database %I names %s',
        datname, refobjid::regrole)
    FROM pg_shdepend JOIN pg_database d ON d.oid = dbid
    WHERE deptype = 'r' AND refclassid = 'pg_authid'::regclass
    UNION
    SELECT relowner::regrole::text, format('%s owns %s, and an owner is exempt from its row '
        'policies', relowner::regrole, oid::regclass)
    FROM pg_class WHERE relrowsecurity AND NOT relforcerowsecurity
    ORDER BY 1, 2
"""
_TESTS_MEMBERSHIP: Final = f"""
    SELECT name FROM (
        SELECT format('the row policy %I on %s', polname, polrelid::regclass),
            concat(pg_get_expr(polqual, polrelid), pg_get_expr(polwithcheck, polrelid))
        FROM pg_policy
        UNION ALL
        SELECT format('the view %s', c.oid::regclass), pg_get_viewdef(c.oid)
        FROM {RELATIONS} WHERE {USER_SCHEMA} AND c.relkind = 'v'
        UNION ALL
        SELECT format('the function %s', p.oid::regprocedure),
            concat(p.prosrc, pg_get_function_sqlbody(p.oid))
        FROM {FUNCTIONS} WHERE {USER_SCHEMA}
    ) code (name, text)
    WHERE text ~* 'pg_has_role|pg_auth_members|pg_group|applicable_roles|enabled_roles'
    ORDER BY 1 LIMIT 1
"""


@dataclass(frozen=True)
class _Edge:
    group: str
    inherits: bool
    grantor: str | None  # None where there is no grant to revoke


class Memberships:
    """Of one role. Every name is quoted for SQL."""

    def __init__(self, connection: Connection, role: str) -> None:
        self._role = role
        self._edges: dict[str, list[_Edge]] = defaultdict(list)
        for member, *edge in connection.execute(_EDGES):
            self._edges[member].append(_Edge(*edge))
        self._bound: dict[str, str] = dict(connection.execute(_BOUND).fetchall())
        self._tests = column(connection, _TESTS_MEMBERSHIP)
        self.direct = sorted({e.group for e in self._edges[role] if e.grantor is not None})

    def reach(self, start: str) -> set[str]:
        """The roles that `start` can become, itself among them."""
        return self._walk(start, (), inherited=False)

    def inherited(self, without: Collection[str] = ()) -> set[str]:
        """Those whose privileges and row policies apply with no SET ROLE."""
        return self._walk(self._role, without, inherited=True)

    def bearing_on_rows(self, group: str) -> str:
        """Why leaving the group could change which rows the role sees; empty if it could not."""
        if bound := sorted(self.reach(group) & self._bound.keys()):
            return self._bound[bound[0]]
        return f"{self._tests[0]} tests memberships" if self._tests else ""

    def revokes(self, group: str) -> list[str]:
        grantors = {e.grantor for e in self._edges[self._role] if e.group == group}
        clauses = sorted(f" GRANTED BY {each}" if each else "" for each in grantors)
        return [f"REVOKE {group} FROM {self._role}{clause};" for clause in clauses]

    def _walk(self, start: str, without: Collection[str], inherited: bool) -> set[str]:
        reached, frontier = {start}, {start}
        while frontier:
            frontier = {
                edge.group
                for member in frontier
                for edge in self._edges[member]
                if (edge.inherits or not inherited)
                and not (member == start and edge.group in without)
            } - reached
            reached |= frontier
        return reached
