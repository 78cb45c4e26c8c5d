"""What keys and the duplicate window share: the ledger's answers, and sealing a marker."""

import json
from typing import Any, Final

import msgspec

from pgguard.ledger import calls
from pgguard.ledger.journal_calls import UNDONE
from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.policy.decide.wording import count_of
from pgguard.session.guards.base import Refused, Work
from pgguard.session.server.own import Own
from pgguard.wire.errors import Error

SERIALIZATION_FAILURE: Final = "40001"
_MAX_WRITES_NAMED: Final = 5
_ENCODE: Final = msgspec.json.Encoder().encode


class Marker:
    """The committed work that a claim has met."""

    def __init__(self, status: bytes, detail: str) -> None:
        self.is_other_work = status == calls.KEY_REUSED
        self.detail = detail
        # A role can store any JSON under its own keys, by calling the ledger directly.
        self.receipt: Any = json.loads(detail)

    def has(self, field: str) -> bool:
        return isinstance(self.receipt, dict) and bool(self.receipt.get(field))

    def describe_undo(self) -> str:
        """A sentence to follow another, if a person has taken the work back."""
        try:
            undo = self.receipt[UNDONE]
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


def marker_met_by(work: Work, claim: Own) -> Marker | None:
    if not claim.rows or claim.value() == calls.CLAIMED:
        return None
    status, stored = claim.row(2)
    return Marker(status or b"", work.dialect.decode(stored or b"null"))


def note_transaction_id(work: Work, claim: Own) -> None:
    # It may run once the work has committed, when no answer is a reason to fail.
    if claim.rows and len(claim.rows[0]) > 2:
        work.attempt.note_transaction_id(work.dialect.decode(claim.rows[0][2]))


def refusal_over(work: Work, marker: Marker, rule: Rule, happened: str, advice: str) -> Refused:
    work.attempt.note_original(marker.receipt)
    if undo := marker.describe_undo():
        happened += undo
        if rule is Rule.ALREADY_APPLIED:
            advice = "Do not send it again unless the user asks; then send it under a new key."
    return Refused(Refusal(rule, happened, advice, detail=marker.detail))


def afresh(claim: Own) -> list[Own]:
    """Above READ COMMITTED the winner's marker is out of sight, so look from a new transaction."""
    begin = Own(b"BEGIN ISOLATION LEVEL READ COMMITTED, READ WRITE")
    return [begin, Own(b"SET LOCAL lock_timeout = '2s'"), claim]


def stored_receipt(work: Work) -> bytes:
    receipt = work.attempt.receipt_once_committed(work.clock.now)
    utf8: bytes = _ENCODE(receipt)
    return utf8 if work.dialect.codec == "utf-8" else work.dialect.encode(utf8.decode())


def seal(work: Work, key: bytes | None, digest: bytes | None) -> Own:
    """Stores the receipt, and stops the commit unless the transaction still holds its marker."""
    return Own(calls.SEAL_OR_STOP, (key, digest, stored_receipt(work)), awaited=False)


def explain_error(own: Own, error: Error) -> None:
    if own.sql == calls.SEAL_OR_STOP and calls.is_stop(error):
        happened = (
            "This transaction no longer holds its ledger marker, so it could be applied twice."
        )
        advice = (
            "Send the whole unit again under the same key, without changing the session's user."
        )
        raise Refused(Refusal(Rule.NOTHING_COMMITTED, happened, advice))
    is_claim = own.sql in (calls.CLAIM_OR_STOP, calls.CLAIM_DUPLICATE)
    if is_claim and error.sqlstate in calls.MISSING_SQLSTATES:
        happened = (
            "This database has no usable pgguard ledger, which keys and duplicate_window need."
        )
        advice = "Stop, and ask an operator to run: pgguard ledger install --dsn <this database>"
        raise Refused(Refusal(Rule.LEDGER_MISSING, happened, advice))
