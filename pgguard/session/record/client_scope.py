"""Whose work a session is doing, by the settings that it has visibly made.

Tenants that share a role share an agent's history, and each must be shown only its own part. A
value lasts here until another replaces it, so a receipt can be read after SET LOCAL has ended.
"""

from pgguard.policy.decide.rules import Rules
from pgguard.policy.decide.scope import in_scope, schemas_in
from pgguard.sql.facts import Statement
from pgguard.sql.settings import ALL, SEARCH_PATH, UNKNOWN

_ALWAYS_IN_SCOPE = ("role", "session_authorization", SEARCH_PATH, UNKNOWN)
_MAX_SETTINGS = 1000


class ClientScope:
    def __init__(self, at_login: dict[str, str], session_id: str, rules: Rules) -> None:
        self._session_id = session_id
        self._unknowns = 0
        self._is_reset = False
        # Hashes of the values. Attempts share it, so it is replaced, and never changed.
        self._values: dict[str, int] | None = None
        for name, value in at_login.items():
            self._set(name, value, rules)
        self._at_login: dict[str, int] | None = self.end_attempt()

    def note(self, statement: Statement, rules: Rules) -> None:
        if ALL in statement.settings:
            self._is_reset = True
        for call in statement.set_to:
            self._is_reset = False
            name = call.name.lower() if isinstance(call.name, str) else UNKNOWN
            self._set(name, call.value if isinstance(call.value, str) else None, rules)

    def end_attempt(self) -> dict[str, int] | None:
        """The scope that the attempt ran in, even if it then reset everything, as a pool does."""
        values = self._values
        if self._is_reset:
            self._values, self._is_reset = self._at_login, False
        return values

    def covers(self, scope: dict[str, int] | None) -> bool:
        return scope is None or scope.items() <= (self._values or {}).items()

    def _set(self, name: str, value: str | None, rules: Rules) -> None:
        is_scope = name in _ALWAYS_IN_SCOPE
        if value == "" or not (is_scope or in_scope([name], rules.profile.scope_settings)):
            return
        values = self._values or {}
        if len(values) >= _MAX_SETTINGS and name not in values:
            name = UNKNOWN
        if value is None or name == UNKNOWN:  # so it equals no other
            self._unknowns += 1
            value = f"{self._session_id} {self._unknowns}"
        digest = hash(tuple(schemas_in(value)) if name == SEARCH_PATH else value)
        if values.get(name) != digest:
            self._values = {**values, name: digest}
