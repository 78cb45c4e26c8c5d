"""Which tables and functions a statement may name.

pgguard cannot know a session's search_path: a role's settings, the DSN, SET ROLE and any function
can change it. So an unqualified name passes only if it would pass in every schema. The
exceptions are the names of built-in functions and of catalogs, which are taken for Postgres's own.
"""

import re
from typing import Final

from pgguard.policy.decide.catalogs import describes_structure, holds_other_tables_data
from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.policy.file.model import Profile
from pgguard.policy.file.patterns import Globs, QualifiedGlobs, denying, is_exact, spelled_names
from pgguard.sql.facts import Name, Statement
from pgguard.sql.functions import is_builtin

MAX_LISTED: Final = 10
STOP: Final = "If the task needs it, stop and tell the user; do not look for a way round."


class NameRules:
    def __init__(self, profile: Profile) -> None:
        self._tables = profile.tables or ()
        self._allowed = QualifiedGlobs(self._tables)
        self._denied = denying(profile.deny_tables)
        self._denied_functions = denying(profile.deny_functions)
        self._denied_fields = Globs(spelled_names(profile.deny_functions))
        self._denies_tables = bool(profile.deny_tables)
        self.active = bool(profile.tables or profile.deny_tables or profile.deny_functions)

    def refusal(self, statement: Statement) -> Refusal | None:
        for function in statement.functions:
            schema = function.schema or ("pg_catalog" if is_builtin(function.name) else "")
            if self._denied_functions.surely(schema.lower(), function.name.lower()):
                return _refuse(
                    f"The policy forbids calling {_sql(function)}.", f"Do without it. {STOP}"
                )
        if statement.hides_sql:
            return _refuse(
                "The policy limits which tables and functions may be used, and pgguard cannot "
                f"tell which ones {statement.hides_sql} would reach.",
                f"Send ordinary statements that name every table they touch. {STOP}",
            )
        return self._table_refusal(statement) or self._ambiguous_call(statement)

    def permits_table(self, table: Name, changed: bool) -> bool:
        schema, name = table.schema, table.name
        structural = not changed and describes_structure(schema, name)
        if structural:
            schema = schema or "pg_catalog"
        if self._denies_tables and (
            self._denied.possibly(schema.lower(), name.lower())
            or holds_other_tables_data(schema, name)
        ):
            return False
        return structural or not self._tables or self._allowed.surely(schema, name)

    def _table_refusal(self, statement: Statement) -> Refusal | None:
        targets = set(statement.targets)
        unqualified: list[str] = []
        spellings: list[str] = []
        for table in dict.fromkeys(statement.tables):
            changed = table in targets
            if self.permits_table(table, changed):
                continue
            options = [] if table.schema else self._spellings(table.name, changed)
            if not options:
                return self._forbidden(table)
            unqualified.append(_sql(table))
            spellings.append(" or ".join(options))
            if len(unqualified) == MAX_LISTED:
                break
        if not unqualified:
            return None
        return _refuse(
            "The policy limits tables by schema, and no schema is given for "
            f"{', '.join(unqualified)}.",
            f"Send the statement again with every table's schema: {', '.join(spellings)}.",
        )

    def _spellings(self, name: str, changed: bool) -> list[str]:
        """The qualified forms of a name that would pass."""
        if name.startswith("pg_"):
            schemas = ["pg_catalog"]
        else:
            schemas = [schema for schema, _ in self._allowed.parts] or ["public"]
        candidates = [Name(schema, name) for schema in dict.fromkeys(schemas)]
        return [
            _sql(table) if is_exact(table.schema) else f"{_identifier(name)} in {table.schema}"
            for table in candidates
            if self.permits_table(table, changed)
        ][:MAX_LISTED]

    def _forbidden(self, table: Name) -> Refusal:
        advice = "Use other tables."
        if self._tables:
            more = ", ..." if len(self._tables) > MAX_LISTED else ""
            advice = f"Use only other tables among {', '.join(self._tables[:MAX_LISTED])}{more}."
        elif not table.schema and not self._denied.surely("", table.name.lower()):
            advice = "If you mean a table outside the schema public, give its schema."
        return _refuse(f"The policy forbids using the table {_sql(table)}.", f"{advice} {STOP}")

    def _ambiguous_call(self, statement: Statement) -> Refusal | None:
        for function in statement.functions:
            if function.schema or is_builtin(function.name):
                continue
            if self._denied_functions.possibly("", function.name.lower()):
                return _refuse(
                    f"{_sql(function)} is called without a schema, so it could be a function that "
                    "the policy forbids.",
                    "Send the statement again with the function's schema before its name.",
                )
        for field in statement.fields:
            if self._denied_fields.match(field.lower()):
                return _refuse(
                    f"Postgres may read .{_identifier(field)} as a call of a function that the "
                    "policy forbids.",
                    "If it is a column, write it without its table's name; if not, do without it.",
                )
        return None


def _refuse(happened: str, advice: str) -> Refusal:
    return Refusal(Rule.NOT_ALLOWED, happened, advice)


def _identifier(name: str) -> str:
    if re.fullmatch(r"[a-z_][a-z0-9_$]*", name):
        return name
    return '"' + name.replace('"', '""') + '"'


def _sql(name: Name) -> str:
    return ".".join([_identifier(part) for part in (name.schema, name.name) if part])
