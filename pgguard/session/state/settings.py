"""The custom settings that the client has visibly set. The server does not list them."""

from typing import Final

from pgguard.session.state.internal import InternalQuery
from pgguard.sql.facts import Kind, Setting, Statement
from pgguard.sql.settings import ALL, SEARCH_PATH

MAX_CUSTOM_SETTINGS: Final = 1000


class CustomSettings:
    def __init__(self, at_login: tuple[str, ...]) -> None:
        self.names: set[str] = set()
        self.overflowed = False
        self.changes = 0  # counts the statements that may have changed any setting
        self.search_path: str | None = None  # the latest that it set for the session
        self.pin_is_unchecked = False  # a reload has pinned a path that may hide the login's own
        # The latest pin of lock_timeout that met the session's own value, its limit, and `changes`.
        self._timeout: InternalQuery | None = None
        self._timeout_limit = self._timeout_changes = 0
        self._add(at_login)

    def note_timeout(self, limit: int, pinned: InternalQuery) -> None:
        self._timeout, self._timeout_limit, self._timeout_changes = pinned, limit, self.changes

    def timeout_under(self, limit: int) -> InternalQuery | None:
        is_current = self._timeout_limit == limit and self._timeout_changes == self.changes
        return self._timeout if is_current else None

    def set_pin_unchecked(self, is_unchecked: bool) -> None:
        self.pin_is_unchecked = is_unchecked

    def note_statement(self, statement: Statement) -> None:
        if statement.setting is not Setting.NONE:
            self.changes += 1
            self._add(statement.settings)
            if statement.setting is Setting.LASTING:
                if statement.search_paths:
                    self.search_path = statement.search_paths[-1]
                elif SEARCH_PATH in statement.settings or ALL in statement.settings:
                    self.search_path = None
        elif statement.may_write and statement.kind is Kind.READ:
            self.changes += 1

    def _add(self, names: tuple[str, ...]) -> None:
        for name in names:
            if "." in name and not name.startswith("pgguard.") and name not in self.names:
                if len(self.names) < MAX_CUSTOM_SETTINGS:
                    self.names.add(name)
                else:
                    self.overflowed = True
