"""The committed work that a key or a repeat has met, in words."""

import json
from typing import Any, Final

from pgguard.policy.decide.wording import count_of
from pgguard.schema import calls
from pgguard.session.state.internal import InternalQuery

SERIALIZATION_FAILURE: Final = "40001"
_MAX_WRITES_NAMED: Final = 5


class Marker:
    def __init__(self, stored: str) -> None:
        self.stored = stored
        # A role can store any JSON under its own keys, by calling the ledger directly.
        self.receipt: Any = json.loads(stored or "null")

    def describe_undo(self) -> str:
        """A sentence to follow another, if a person has taken the work back."""
        try:
            undo = self.receipt[calls.UNDONE]
            return f" It was then undone by {undo['by']} at {undo['at']}."
        except (LookupError, TypeError):
            return ""

    def describe(self) -> str:
        receipt = self.receipt
        try:
            writes = [_describe_write(write) for write in receipt["writes"][:_MAX_WRITES_NAMED]]
            return f" at {receipt['ended_at']} (receipt {receipt['id']}: {', '.join(writes)})"
        except (LookupError, TypeError):
            return ""


def _describe_write(write: Any) -> str:
    subject = " ".join([write["command"], *write["tables"]])
    rows = write["rows"]
    return f"{subject} ({count_of(rows, 'row')})" if isinstance(rows, int) else subject


def afresh(own: InternalQuery) -> list[InternalQuery]:
    """Above READ COMMITTED the winner's marker is out of sight, so look from a new transaction."""
    return [InternalQuery(calls.BEGIN_AFRESH), InternalQuery(b"SET LOCAL lock_timeout = '2s'"), own]
