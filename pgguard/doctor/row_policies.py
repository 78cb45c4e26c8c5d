"""Row policies that read a pinned setting, and the restrictive ones that make that safe.

Any function can change a custom setting, and change it back. So beside the application's policies
goes a restrictive copy that reads `pgguard.setting()` instead. While the setting is left alone the
copy hides nothing, and otherwise it hides whatever the pinned value would not have shown.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Final

from psycopg import sql

from pgguard.doctor.findings import FUNCTIONS, RELATIONS, USER_SCHEMA, Connection, column

COMMANDS: Final = {"r": "SELECT", "a": "INSERT", "w": "UPDATE", "d": "DELETE"}
MAX_DEPTH: Final = 5  # of functions that call one another

# The login role, and each role that it can become and that could then use the table.
_POLICIES: Final = f"""
    SELECT c.oid, c.oid::regclass::text, quote_ident(polname), polpermissive, polcmd::text,
        pg_get_expr(polqual, polrelid), pg_get_expr(polwithcheck, polrelid),
        array_agg(quote_ident(me.rolname) ORDER BY me.rolname),
        array_agg(quote_ident(me.rolname)) FILTER (WHERE bound)
    FROM {RELATIONS} JOIN pg_policy AS p ON polrelid = c.oid, pg_roles AS me, LATERAL (
        SELECT bool_or(CASE r WHEN 0 THEN true ELSE pg_has_role(me.oid, r, 'USAGE') END) AS bound
        FROM unnest(polroles) AS r
    ) AS applies
    WHERE pg_has_role(%(user)s, me.oid, 'MEMBER') AND (
        has_any_column_privilege(me.oid, c.oid, 'SELECT, INSERT, UPDATE')
        OR has_table_privilege(me.oid, c.oid, 'DELETE')
    )
    GROUP BY 1, 2, 3, 4, 5, 6, 7 HAVING bool_or(bound) ORDER BY 2, 3
"""
_DEFINITIONS: Final = f"""
    SELECT p.proname || '(', coalesce(pg_get_function_sqlbody(p.oid), p.prosrc),
        CASE WHEN p.pronargs = 0 AND NOT p.proretset THEN p.oid::regprocedure::text END,
        p.prorettype::regtype::text
    FROM {FUNCTIONS} WHERE {USER_SCHEMA} AND p.prokind = 'f'
    UNION ALL
    SELECT c.relname::text, pg_get_viewdef(c.oid), NULL, NULL
    FROM {RELATIONS} WHERE {USER_SCHEMA} AND c.relkind = 'v'
"""
_ONE_EXPRESSION: Final = re.compile(
    r"\s*(?:BEGIN(?:\s+ATOMIC)?\s+)?(?:SELECT|RETURN)\b([^;]*?)\s*(?:;\s*(?:END\s*;?\s*)?)?",
    re.IGNORECASE,
)
_NOT_INLINED: Final = re.compile(r"\bFROM\b|--|/\*|\\", re.IGNORECASE)
_NAME: Final = re.compile(r'(?:"([^"]+)"|([\w$]+))\s*(\(?)')
_PROVEN: Final = r"pgguard\.setting\s*\(\s*'[^']*'(?:::text)?\s*\)"


@dataclass(frozen=True)
class RowPolicy:
    table_oid: int
    table: str
    name: str
    is_permissive: bool
    command: str  # as in pg_policy
    using: str | None
    check: str | None
    users: list[str]  # the roles, among those that the login can be, that may use the table
    bound: list[str]  # those of them to which the policy applies

    def covers(self, command: str) -> bool:
        return self.command in ("*", command)

    def text(self) -> str:
        return f"{self.using or ''} {self.check or ''}"


@dataclass
class Changes:
    """What brings the restrictive policies up to date."""

    statements: list[str] = field(default_factory=list)
    outdated: list[str] = field(default_factory=list)  # tables that have an earlier copy
    by_hand: list[str] = field(default_factory=list)  # tables whose policies cannot be copied


class SettingReaders:
    """Tells which pinned settings an expression trusts, also through functions and views."""

    def __init__(self, connection: Connection, settings: Iterable[str]) -> None:
        self._settings = sorted(settings)
        self._readers: dict[str, set[str]] = {}  # by a view's name, or a function's and "("
        self._bodies: dict[str, str] = {}
        definitions = connection.execute(_DEFINITIONS).fetchall()
        for _ in range(MAX_DEPTH):
            for name, source, call, result in definitions:
                if trusted := self.trusted_by(source):
                    self._readers.setdefault(name.lower(), set()).update(trusted)
                    body = _ONE_EXPRESSION.fullmatch(source)
                    if call and body and not _NOT_INLINED.search(body[1]):
                        self._bodies[call] = f"(SELECT {body[1].strip()})::{result}"

    def trusted_by(self, expression: str) -> set[str]:
        text = re.sub(_PROVEN, "", expression.lower())
        trusted = {name for name in self._settings if f"'{name}'" in text}
        for quoted, bare, call in _NAME.findall(text):
            for name in (quoted + bare, f"{quoted}{bare}{call}"):
                trusted |= self._readers.get(name, set())
        return trusted

    def with_proof(self, expression: str) -> str:
        """With `pgguard.setting()` wherever it can take the place of the bare setting."""
        for _ in range(MAX_DEPTH):
            for call, body in self._bodies.items():
                expression = _replace(expression, rf"(?<![\w.\"]){re.escape(call)}", body)
        for name in self._settings:
            arguments = rf"\(\s*'{re.escape(name)}'(?:::text)?\s*(?:,\s*[\w']+\s*)?\)"
            bare = rf"(?i)(?<![\w.])(?:pg_catalog\.)?current_setting\s*{arguments}"
            expression = _replace(expression, bare, _proven(name))
        return expression


class RowSecurity:
    def __init__(self, connection: Connection, user: str, settings: Iterable[str]) -> None:
        self._user = user
        (self._role,) = column(connection, "SELECT quote_ident(%s)", user)
        self._prefix = f"pgguard_{_hash(user)}_"
        self.readers = SettingReaders(connection, settings)
        self._tables: dict[str, list[RowPolicy]] = {}
        for row in connection.execute(_POLICIES, {"user": user}):
            self._tables.setdefault(row[1], []).append(RowPolicy(*row))
        self.policies = [each for table in self._tables.values() for each in table]

    def tenant_tables(self) -> list[int]:
        """Those with a policy that goes by a pinned setting, in either way."""
        return [
            each.table_oid
            for each in self.policies
            if self.readers.trusted_by(each.text()) or re.search(_PROVEN, each.text())
        ]

    def trusting(self) -> Iterator[RowPolicy]:
        """The policies that trust a bare setting, with no restrictive one to hold them to it."""
        for policy in self.policies:
            commands = [command for command in COMMANDS if policy.covers(command)]
            trusted = self.readers.trusted_by(policy.text())
            if not all(self._is_held(policy, each, name) for each in commands for name in trusted):
                yield policy

    def _is_held(self, policy: RowPolicy, command: str, setting: str) -> bool:
        def holds(expression: str | None) -> bool:
            is_proven = f"pgguard.setting('{setting}'" in (expression or "").lower()
            return is_proven and not self.readers.trusted_by(expression or "")

        return any(
            (command == "a" or holds(other.using))
            and (command in "rd" or holds(other.check or other.using))
            for other in self._tables[policy.table]
            if not other.is_permissive and other.covers(command)
            if {*policy.bound} <= {*other.bound}
        )

    def changes(self) -> Changes:
        changes = Changes()
        trusting = {policy.table for policy in self.trusting()}
        for table, policies in self._tables.items():
            present = {each.name for each in policies if each.name.startswith(self._prefix)}
            if table not in trusting and not present:
                continue
            theirs = [each for each in policies if not each.name.startswith("pgguard_")]
            wanted = dict(self._restrictive(theirs))
            if any(map(self.readers.trusted_by, wanted.values())):
                changes.by_hand += [table] * (table in trusting)
                continue
            for name in sorted(present - {*wanted}):
                changes.statements.append(f"DROP POLICY {name} ON {table};")
                changes.outdated.append(table)
            changes.statements += [
                f"CREATE POLICY {name} ON {table} {definition};"
                for name, definition in wanted.items()
                if name not in present
            ]
        return changes

    def _restrictive(self, policies: list[RowPolicy]) -> Iterator[tuple[str, str]]:
        """Names and definitions. A name holds its definition's hash, which shows a stale one."""
        is_uniform = all(each.command == "*" for each in policies)
        for command, word in ({"*": "ALL"} if is_uniform else COMMANDS).items():
            applying = [each for each in policies if each.covers(command)]
            if not any(self.readers.trusted_by(each.text()) for each in applying):
                continue
            roles = applying[0].users
            definition = f"AS RESTRICTIVE FOR {word} TO {', '.join(roles)}"
            if command != "a":
                definition += f"\n    USING ({self._condition(applying, roles, False)})"
            if command not in "rd":
                definition += f"\n    WITH CHECK ({self._condition(applying, roles, True)})"
            yield f"{self._prefix}{word.lower()}_{_hash(definition)}", definition

    def _condition(self, policies: list[RowPolicy], roles: list[str], is_check: bool) -> str:
        permitted, required, trusted = [], [], set()
        for policy in policies:
            trusted |= self.readers.trusted_by(policy.text())
            expression = (policy.check if is_check else None) or policy.using
            if expression and policy.is_permissive:
                permitted.append(self.readers.with_proof(expression))
            elif expression and self.readers.trusted_by(expression):
                required.append(self.readers.with_proof(expression))
        # Some policies show every row when the setting is missing.
        terms = [f"{_proven(name)} IS NOT NULL" for name in sorted(trusted)]
        condition = " AND ".join([*terms, f"({' OR '.join(permitted) or 'false'})", *required])
        if roles == [self._role]:
            return condition
        # SET ROLE would shed a policy that names only the login, and a group has other members.
        return f"SESSION_USER <> {sql.quote(self._user)} OR {condition}"


def _proven(name: str) -> str:
    """As a sub-select it runs once for a statement, and not for each row."""
    return f"(SELECT pgguard.setting('{name}'))"


def _replace(text: str, pattern: str, replacement: str) -> str:
    return re.sub(pattern, lambda _: replacement, text)


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]
