"""The parts of the doctor's report."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import psycopg

Connection = psycopg.Connection[tuple[Any, ...]]


class Grade(StrEnum):
    """Worst first."""

    CRITICAL = "critical"  # a promise or a rule of the policy does not hold
    WARNING = "warning"  # a way past the policy that takes an unusual statement
    NOTE = "note"


@dataclass(frozen=True)
class Finding:
    grade: Grade
    id: str
    problem: str
    objects: list[str]
    fix: str


@dataclass(frozen=True)
class Ailment:
    """A finding that waits for the objects which have it. `fix` may mention {role}."""

    grade: Grade
    id: str
    problem: str
    fix: str

    def among(self, objects: Iterable[str], role: str) -> list[Finding]:
        names = sorted(set(objects))
        fix = self.fix.format(role=role)
        return [Finding(self.grade, self.id, self.problem, names, fix)] if names else []


def column(connection: Connection, query: str, *parameters: object) -> list[Any]:
    return [row[0] for row in connection.execute(query, parameters or None)]


# `pgguard init` has no login as the agent, so it names the role in this setting.
EXAMINED_ROLE = "pgguard.examined_role"
_LOGIN = f"coalesce(nullif(current_setting('{EXAMINED_ROLE}', true), ''), session_user)"
# The login role and every role that it can become with SET ROLE.
REACH = f"WITH RECURSIVE me AS (SELECT * FROM pg_roles WHERE pg_has_role({_LOGIN}, oid, 'MEMBER'))"
USER_SCHEMA = (
    "n.nspname !~ '^(pg_|pgguard_mask_)' AND n.nspname NOT IN ('information_schema', 'pgguard')"
)
RELATIONS = "pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace"
FUNCTIONS = "pg_proc p JOIN pg_namespace n ON n.oid = p.pronamespace"
IS_TABLE = "c.relkind IN ('r', 'p', 'v', 'm', 'f')"


def _privileged(test: str) -> str:
    return f"EXISTS (SELECT FROM me WHERE {test})"


_IN_SCHEMA = "has_schema_privilege(me.oid, n.oid, 'USAGE')"
READABLE = _privileged(f"{_IN_SCHEMA} AND has_any_column_privilege(me.oid, c.oid, 'SELECT')")
WRITABLE = _privileged(
    f"{_IN_SCHEMA} AND (has_any_column_privilege(me.oid, c.oid, 'INSERT, UPDATE') "
    "OR has_table_privilege(me.oid, c.oid, 'DELETE, TRUNCATE'))"
)
CALLABLE = _privileged(f"{_IN_SCHEMA} AND has_function_privilege(me.oid, p.oid, 'EXECUTE')")
