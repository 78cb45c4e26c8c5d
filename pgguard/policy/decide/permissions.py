"""What a profile lets a statement do, whatever state the session is in."""

import re
from typing import Final

from pgguard.policy.decide import wording
from pgguard.policy.decide.name_rules import STOP, NameRules
from pgguard.policy.decide.pins import other_search_path
from pgguard.policy.decide.principal import changes_a_pin
from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.policy.decide.temporary import as_judged, is_temporary
from pgguard.policy.file.model import ALL_KINDS, Profile
from pgguard.policy.file.patterns import QualifiedGlobs
from pgguard.sql.facts import Kind, Statement

KIND_WORDS: Final = {
    "read": "reads",
    "write": "writes to data",
    "ddl": "schema changes",
    "admin": "administration",
    "maintenance": "maintenance",
}
_ADMIN_CLAUSE: Final = re.compile(r"\b(?:OWNER TO|ROW LEVEL SECURITY)\b", re.IGNORECASE)


class Permissions:
    def __init__(self, profile: Profile, guards_writes: bool, guards_all: bool) -> None:
        self._forbidden = frozenset(Kind(kind) for kind in ALL_KINDS if kind not in profile.allow)
        self._allowed_words = ", ".join([KIND_WORDS[kind] for kind in profile.allow])
        self.names: NameRules = NameRules(profile)
        self._routines = QualifiedGlobs(profile.routines)
        self._require_where = profile.require_where
        self._destroys_freely = profile.destructive == profile.irreversible == "allow"
        self._max_rows_changed = profile.max_rows_changed
        self._search_path = profile.search_path
        self._pinned: tuple[str, ...] = tuple(profile.settings or ())
        self._admits_temporary = profile.temporary_objects
        self._limits_writes = profile.write_tables is not None
        self._inspects_commit: bool = guards_all or profile.read_only
        self._guards_commit = guards_writes or bool(profile.max_rows_returned)
        self.read_only: bool = profile.read_only
        # When true, refusal() never refuses.
        self.unrestricted: bool = not (
            self._forbidden
            or self.names.active
            or self._require_where
            or self._guards_commit
            or self._search_path
            or self._pinned
        )

    def is_routine(self, statement: Statement) -> bool:
        """An entry with a schema covers only calls that give it: search_path could pick another."""
        routine = statement.routine
        return routine is not None and self._routines.surely(routine.schema, routine.name)

    def refusal(
        self, statement: Statement, temporary_names: frozenset[str] = frozenset()
    ) -> Refusal | None:
        """`temporary_names` are those that the session is believed to have given to its own."""
        if statement.shows:
            return None
        if self._admits_temporary:
            statement = as_judged(statement, temporary_names)
        refusal = self._by_kind(statement)
        if refusal is None and statement.search_paths and self._search_path:
            refusal = other_search_path(self._search_path, statement.search_paths)
        if refusal is None and self._pinned:
            refusal = changes_a_pin(self._pinned, statement)
        if refusal is None and self.names.active:
            refusal = self.names.refusal(statement)
        if refusal is None:
            refusal = self._by_effect(statement)
        if refusal is None and statement.body is not None:
            refusal = self.refusal(statement.body, temporary_names)
        if refusal is None and statement.temporary is not None and self._admits_temporary:
            refusal = self._by_body(statement.temporary.body or ())
        return refusal

    def refusals(self, statement: Statement, temporary: frozenset[str]) -> list[Refusal | None]:
        """By each aspect, where `refusal` stops at the first."""
        if self._admits_temporary:
            statement = as_judged(statement, temporary)
        by_names = self.names.refusal(statement) if self.names.active else None
        return [self._by_kind(statement), by_names, self._by_effect(statement)]

    def _by_body(self, body: tuple[Statement, ...]) -> Refusal | None:
        for statement in body:
            if self._limits_writes and any(is_temporary(each) for each in statement.targets):
                return wording.through_temporary_view()
            if refusal := self.refusal(statement):
                return refusal
        return None

    def _by_kind(self, statement: Statement) -> Refusal | None:
        if statement.kind in self._forbidden:
            instead = f"Only these are allowed: {self._allowed_words}. " * bool(self._allowed_words)
            return Refusal(
                Rule.NOT_ALLOWED,
                f"The policy forbids {KIND_WORDS[statement.kind.value]} on this connection, "
                f"which includes this {statement.command}{_admin_clause(statement)}: allow lacks "
                f'"{statement.kind.value}".',
                instead + STOP,
                key="allow" if statement.temporary is None else "temporary_objects",
            )
        if self.read_only and statement.escapes_read_only:
            return Refusal(
                Rule.NOT_ALLOWED,
                f"This connection is read-only, and {statement.escapes_read_only} could change "
                "something or lift that limit.",
                f"Send only reads, without it. {STOP}",
            )
        return None

    def _by_effect(self, statement: Statement) -> Refusal | None:
        if self._require_where and statement.missing_where:
            return Refusal(
                Rule.MISSING_WHERE,
                "An UPDATE or DELETE has no WHERE that tests a column, so it would change every "
                "row.",
                "Add a WHERE that selects only the rows you mean to change.",
            )
        if statement.standalone and statement.destroys and not self._destroys_freely:
            return wording.destructive_standalone(statement)
        if self._max_rows_changed is not None and statement.truncates:
            return Refusal(
                Rule.TOO_MANY_ROWS,
                "TRUNCATE removes every row uncounted, and a transaction may change at most "
                f"{self._max_rows_changed} rows.",
                f"Use DELETE with a WHERE that stays within that limit. {STOP}",
            )
        if self._guards_commit and statement.two_phase:
            return wording.two_phase()
        if statement.holds_cursor and statement.may_write and self._inspects_commit:
            return wording.held_cursor()
        return None


def _admin_clause(statement: Statement) -> str:
    """What makes administration of an ALTER that would otherwise be a schema change."""
    clause = _ADMIN_CLAUSE.search(statement.redacted) if statement.kind is Kind.ADMIN else None
    return "" if clause is None else f" ... {clause[0].upper()}"
