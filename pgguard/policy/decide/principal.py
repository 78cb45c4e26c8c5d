"""Who is asking, and so who owns a session's work."""

import hashlib
import json
from dataclasses import dataclass
from typing import Final

from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.sql.facts import Statement
from pgguard.sql.settings import UNKNOWN

PRINCIPAL_SETTING: Final = "pgguard.principal"


@dataclass(frozen=True)
class Principal:
    role: str
    subject: str = ""  # the token's, if the login had one
    settings: tuple[tuple[str, str], ...] = ()  # the pinned values, in order of name

    def is_bare_role(self) -> bool:
        return not (self.subject or self.settings)

    def digest(self) -> str:
        """Tells a role's principals apart. The ledger stores it, so its form must never change."""
        if self.is_bare_role():
            return ""
        return hashlib.sha256(json.dumps([self.subject, self.settings]).encode()).hexdigest()


def changes_a_pin(pinned: tuple[str, ...], statement: Statement) -> Refusal | None:
    """RESET ALL and DISCARD ALL pass, as pools need: the next statement is pinned again."""
    if statement.holds_cursor:
        return Refusal(
            Rule.NOT_ALLOWED,
            f"The policy pins {', '.join(pinned)} for each transaction, and a cursor WITH HOLD "
            "would outlive that.",
            "Declare the cursor without WITH HOLD, inside BEGIN and COMMIT.",
            key="settings",
        )
    for name in statement.settings:
        if name in pinned or name in (UNKNOWN, PRINCIPAL_SETTING):
            doubt = "pgguard cannot tell whether this" if name == UNKNOWN else "this"
            what = ", ".join(pinned) if name == UNKNOWN else name
            return Refusal(
                Rule.NOT_ALLOWED,
                f"The policy pins {what}, and {doubt} sets it.",
                "It already has its value. Leave it alone, and spell out any other setting's name.",
                key="settings",
            )
    return None
