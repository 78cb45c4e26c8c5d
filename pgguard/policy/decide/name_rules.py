"""Which tables and functions a statement may name.

With no search_path in the profile, a name with no schema passes only if it would pass in every
schema, since roles, DSNs and functions can change the path. With one, it may pass in only some of
its schemas. The others are then `Suspect`s, which the server rules out ahead of the statement.
The exceptions are the names of built-in functions and of catalogs: those are taken for
Postgres's own.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Final

from pgguard.policy.decide.catalogs import describes_structure, holds_other_tables_data
from pgguard.policy.decide.pins import identifier
from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.policy.decide.temporary import as_judged
from pgguard.policy.file.model import Profile
from pgguard.policy.file.patterns import Globs, QualifiedGlobs, denying, is_exact, spelled_names
from pgguard.sql.facts import Kind, Name, Statement
from pgguard.sql.functions import is_builtin
from pgguard.sql.temporary import TEMPORARY_SCHEMA

MAX_LISTED: Final = 10
_REMEMBERED_TABLES: Final = 1024
STOP: Final = "If the task needs it, stop and tell the user; do not look for a way round."


@dataclass(frozen=True)
class Suspect:
    """A forbidden table that a bare name might stand for."""

    table: Name
    changed: bool
    may_be_new: bool  # the statement may create it


class NameRules:
    def __init__(self, profile: Profile) -> None:
        self._tables = profile.tables or ()
        self._allowed = QualifiedGlobs(self._tables)
        self._denied = denying(profile.deny_tables)
        self._denied_functions = denying(profile.deny_functions)
        self._denied_fields = Globs(spelled_names(profile.deny_functions))
        self._denies_tables = bool(profile.deny_tables)
        self._write_tables = profile.write_tables
        self._writable = QualifiedGlobs(profile.write_tables or ())
        self._path = profile.search_path or ()
        self._admits_temporary = profile.temporary_objects
        self._known_key_against = lru_cache(maxsize=_REMEMBERED_TABLES)(self._key_against)
        self.active = bool(profile.tables or profile.deny_tables or profile.deny_functions) or (
            profile.write_tables is not None
        )
        self.has_suspects: bool = len(self._path) > 1 and (
            bool(profile.tables) or profile.write_tables is not None
        )

    def refusal(self, statement: Statement) -> Refusal | None:
        for function in statement.functions:
            schema = function.schema or ("pg_catalog" if _is_built_in(function, statement) else "")
            if self._denied_functions.surely(schema.lower(), function.name.lower()):
                happened = f"The policy forbids calling {_sql(function)}."
                return _refuse(happened, f"Do without it. {STOP}", "deny_functions")
        if statement.hides_sql:
            return _refuse(
                "The policy limits which tables and functions may be used, and pgguard cannot "
                f"tell which ones {statement.hides_sql} would reach.",
                f"Send ordinary statements that name every table they touch. {STOP}",
            )
        return self._table_refusal(statement) or self._ambiguous_call(statement)

    def permits_table(self, table: Name, changed: bool) -> bool:
        return not self.key_against(table, changed)

    def key_against(self, table: Name, changed: bool) -> str:
        """The key that forbids this use of the table; empty if none does."""
        if table.schema or not self._path:
            return self._known_key_against(table.schema, table.name, changed)
        for schema in ("pg_catalog",) if table.name.startswith("pg_") else self._path:
            if key := self._known_key_against(schema, table.name, changed):
                return key
        return ""

    def suspects(self, statement: Statement) -> list[Suspect]:
        """For a statement that has passed, and for the statements inside it."""
        if self._admits_temporary:
            statement = as_judged(statement, frozenset())
        bare = [
            (table.name, changed)
            for table, changed in self._uses(statement)
            if not table.schema and not table.name.startswith("pg_")
        ]
        found = [
            Suspect(Name(schema, name), changed, _may_create(statement))
            for name, changed in dict.fromkeys(bare)
            for schema in self._path
            if self._known_key_against(schema, name, changed)
        ]
        if statement.command.startswith("ALTER"):  # a new name is in the schema of the old one
            schemas = dict.fromkeys([each.table.schema for each in found])
            found += [Suspect(Name(at, name), True, True) for at in schemas for name, _ in bare]
        inner = [] if statement.body is None else [statement.body]
        if statement.temporary is not None:
            inner += statement.temporary.body or ()
        for each in inner:
            found += self.suspects(each)
        return list(dict.fromkeys(found))

    def refusal_of(self, suspect: Suspect) -> Refusal:
        """Once the server has found that the bare name does stand for it."""
        table = suspect.table
        key = self.key_against(table, suspect.changed)
        options = " or ".join(self._spellings(table.name, suspect.changed))
        if not key:
            return _no_schema([identifier(table.name)], [options])
        refusal = self._forbidden(table, key)
        return Refusal(
            refusal.rule,
            f"{refusal.happened} That is what {identifier(table.name)} means with no schema.",
            f"If you mean {options}, write that. " * bool(options) + refusal.advice,
            key=key,
            table=str(table),
        )

    def _uses(self, statement: Statement) -> list[tuple[Name, bool]]:
        """Each table, and whether the statement changes it."""
        targets = {(each.schema, each.name) for each in statement.targets}  # a Name hashes slowly
        # A new name, a partition and a parent are changed as much as the table that ALTER names.
        alters_all = self._write_tables is not None and statement.command.startswith("ALTER")
        return [
            (table, alters_all or (table.schema, table.name) in targets)
            for table in statement.tables
        ]

    def _is_left_to_server(self, statement: Statement, table: Name, changed: bool) -> bool:
        """Nothing can be sent just ahead of a statement that runs outside any transaction."""
        if table.schema or table.name.startswith("pg_") or statement.standalone:
            return False
        keys = [self._known_key_against(schema, table.name, changed) for schema in self._path]
        # A new table goes to the first schema. LOCK gets a shorter path in place of a check.
        is_first_needed = _may_create(statement) or statement.inert
        return "deny_tables" not in keys and "" in (keys[:1] if is_first_needed else keys)

    def _key_against(self, schema: str, name: str, changed: bool) -> str:
        if schema == TEMPORARY_SCHEMA and self._admits_temporary:
            return ""
        structural = not changed and describes_structure(schema, name)
        if structural:
            schema = schema or "pg_catalog"
        if self._denies_tables and (
            self._denied.possibly(schema.lower(), name.lower())
            or holds_other_tables_data(schema, name)
        ):
            return "deny_tables"
        if self._tables and not structural and not self._allowed.surely(schema, name):
            return "tables"
        if changed and self._write_tables is not None and not self._writable.surely(schema, name):
            return "write_tables"
        return ""

    def _table_refusal(self, statement: Statement) -> Refusal | None:
        unqualified: list[str] = []
        spellings: list[str] = []
        for table, changed in self._uses(statement):
            key = self.key_against(table, changed)
            if not key or self._is_left_to_server(statement, table, changed):
                continue
            options = [] if table.schema else self._spellings(table.name, changed)
            if not options:
                return self._forbidden(table, key)
            if _sql(table) in unqualified:
                continue
            unqualified.append(_sql(table))
            spellings.append(" or ".join(options))
            if len(unqualified) == MAX_LISTED:
                break
        return _no_schema(unqualified, spellings) if unqualified else None

    def _spellings(self, name: str, changed: bool) -> list[str]:
        """The qualified forms of a name that would pass."""
        if name.startswith("pg_"):
            schemas = ["pg_catalog"]
        else:
            parts = self._allowed.parts or (self._writable.parts if changed else [])
            schemas = list(self._path) or [schema for schema, _ in parts] or ["public"]
        candidates = [Name(schema, name) for schema in dict.fromkeys(schemas)]
        return [
            _sql(table) if is_exact(table.schema) else f"{identifier(name)} in {table.schema}"
            for table in candidates
            if self.permits_table(table, changed)
        ][:MAX_LISTED]

    def _forbidden(self, table: Name, key: str) -> Refusal:
        use, advice = "using", "Use other tables."
        if key == "write_tables":
            use, advice = "writing to", "Only read it."
            if self._write_tables:
                advice = f"Write only to {_some_of(self._write_tables)}."
        elif self._tables:
            advice = f"Use only other tables among {_some_of(self._tables)}."
        elif not table.schema and not self._path:
            if not self._denied.surely("", table.name.lower()):
                advice = "If you mean a table outside the schema public, give its schema."
        if self._admits_temporary and not table.schema:
            advice += (
                f" If it is a temporary one, write {_sql(Name(TEMPORARY_SCHEMA, table.name))}."
            )
        happened = f"The policy forbids {use} the table {_sql(table)}."
        return Refusal(Rule.NOT_ALLOWED, happened, f"{advice} {STOP}", key=key, table=str(table))

    def _ambiguous_call(self, statement: Statement) -> Refusal | None:
        for function in statement.functions:
            if function.schema or _is_built_in(function, statement):
                continue
            name = function.name.lower()
            if any(self._denied_functions.possibly(s.lower(), name) for s in self._path or ("",)):
                return _refuse(
                    f"{_sql(function)} is called without a schema, so it could be a function that "
                    "the policy forbids.",
                    "Send the statement again with the function's schema before its name.",
                )
        for field in statement.fields:
            if self._denied_fields.match(field.lower()):
                return _refuse(
                    f"Postgres may read .{identifier(field)} as a call of a function that the "
                    "policy forbids.",
                    "If it is a column, write it without its table's name; if not, do without it.",
                )
        return None


def _refuse(happened: str, advice: str, key: str = "") -> Refusal:
    return Refusal(Rule.NOT_ALLOWED, happened, advice, key=key)


def _no_schema(names: list[str], spellings: list[str]) -> Refusal:
    return _refuse(
        f"The policy limits tables by schema, and no schema is given for {', '.join(names)}.",
        f"Send the statement again with every table's schema: {', '.join(spellings)}.",
        "search_path",
    )


def _may_create(statement: Statement) -> bool:
    return statement.kind is not Kind.READ and statement.kind is not Kind.WRITE


def _some_of(patterns: tuple[str, ...]) -> str:
    return ", ".join(patterns[:MAX_LISTED]) + (", ..." if len(patterns) > MAX_LISTED else "")


def _sql(name: Name) -> str:
    return ".".join([identifier(part) for part in (name.schema, name.name) if part])


def _is_built_in(function: Name, statement: Statement) -> bool:
    return is_builtin(function.name) and function.name not in statement.namesakes
