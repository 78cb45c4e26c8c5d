"""What a profile lets a statement do, whatever state the session is in."""

from typing import Final

from pgguard.policy.decide import wording
from pgguard.policy.decide.name_rules import STOP, NameRules
from pgguard.policy.decide.refusal import Refusal, Rule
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


class Permissions:
    def __init__(self, profile: Profile, guards_writes: bool, guards_all: bool) -> None:
        self._forbidden = frozenset(Kind(kind) for kind in ALL_KINDS if kind not in profile.allow)
        self._allowed_words = ", ".join([KIND_WORDS[kind] for kind in profile.allow])
        self._names = NameRules(profile)
        self._routines = QualifiedGlobs(profile.routines)
        self._require_where = profile.require_where
        self._max_rows_changed = profile.max_rows_changed
        self._inspects_commit: bool = guards_all or profile.read_only
        self._guards_commit = guards_writes or bool(profile.max_rows_returned)
        self.read_only: bool = profile.read_only
        # When true, refusal() never refuses.
        self.unrestricted: bool = not (
            self._forbidden or self._names.active or self._require_where or self._guards_commit
        )

    def is_routine(self, statement: Statement) -> bool:
        """An entry with a schema covers only calls that give it: search_path could pick another."""
        routine = statement.routine
        return routine is not None and self._routines.surely(routine.schema, routine.name)

    def refusal(self, statement: Statement) -> Refusal | None:
        if statement.shows:
            return None
        refusal = self._by_kind(statement)
        if refusal is None and self._names.active:
            refusal = self._names.refusal(statement)
        if refusal is None:
            refusal = self._by_effect(statement)
        if refusal is None and statement.body is not None:
            refusal = self.refusal(statement.body)
        return refusal

    def _by_kind(self, statement: Statement) -> Refusal | None:
        if statement.kind in self._forbidden:
            instead = f"Only these are allowed: {self._allowed_words}. " * bool(self._allowed_words)
            return Refusal(
                Rule.NOT_ALLOWED,
                f"The policy forbids {KIND_WORDS[statement.kind.value]} on this connection, "
                f"which includes this {statement.command}.",
                instead + STOP,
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
            return Refusal(
                Rule.NOT_ALLOWED,
                "A cursor WITH HOLD runs during COMMIT, after the policy's checks, and this one "
                "calls a function that might write.",
                "Declare the cursor without WITH HOLD, inside BEGIN and COMMIT.",
            )
        return None
