"""The rules by which pgguard refuses, and the parts of a refusal."""

from enum import Enum
from typing import Final


class Rule(Enum):
    WRITE_OUTSIDE_TRANSACTION = "write_outside_transaction"
    MULTI_STATEMENT_WRITE = "multi_statement_write"
    PHANTOM_TRANSACTION = "phantom_transaction"
    TRANSACTION_FAILED = "transaction_failed"
    NOTHING_COMMITTED = "nothing_committed"
    RECOVERY_FAILED = "recovery_failed"
    UPSTREAM_LOST = "upstream_lost"
    OUTCOME_UNKNOWN = "outcome_unknown"
    UNPARSABLE = "unparsable"
    KEY_REQUIRED = "key_required"
    LEDGER_MISSING = "ledger_missing"
    JOURNAL_MISSING = "journal_missing"
    PREVIEW = "preview"
    ALREADY_APPLIED = "already_applied"
    KEY_REUSED = "key_reused"
    CHECK_FAILED = "check_failed"
    TOO_MANY_ROWS = "too_many_rows"
    TOO_LARGE = "too_large"
    NOT_ALLOWED = "not_allowed"
    MASKED_COLUMN = "masked_column"
    MISSING_WHERE = "missing_where"
    DESTRUCTIVE = "destructive"
    IRREVERSIBLE = "irreversible"
    APPROVAL_REQUIRED = "approval_required"
    APPROVAL_DENIED = "approval_denied"
    TIMEOUT = "timeout"
    BUDGET_EXHAUSTED = "budget_exhausted"
    AUDIT_UNAVAILABLE = "audit_unavailable"


SQLSTATES: Final = {
    Rule.WRITE_OUTSIDE_TRANSACTION: "25P01",
    Rule.MULTI_STATEMENT_WRITE: "25P01",
    Rule.PHANTOM_TRANSACTION: "25000",
    Rule.TRANSACTION_FAILED: "25P02",
    Rule.NOTHING_COMMITTED: "25P02",
    Rule.RECOVERY_FAILED: "08006",
    Rule.UPSTREAM_LOST: "08006",
    Rule.OUTCOME_UNKNOWN: "08007",
    Rule.UNPARSABLE: "42601",
    Rule.KEY_REQUIRED: "55000",
    Rule.LEDGER_MISSING: "55000",
    Rule.JOURNAL_MISSING: "55000",
    Rule.PREVIEW: "25000",
    Rule.ALREADY_APPLIED: "55000",
    Rule.KEY_REUSED: "55000",
    Rule.CHECK_FAILED: "23000",
    Rule.TOO_MANY_ROWS: "54000",
    Rule.TOO_LARGE: "54000",
    Rule.NOT_ALLOWED: "42501",
    Rule.MASKED_COLUMN: "42501",
    Rule.MISSING_WHERE: "42501",
    Rule.DESTRUCTIVE: "42501",
    Rule.IRREVERSIBLE: "42501",
    Rule.APPROVAL_REQUIRED: "55000",
    Rule.APPROVAL_DENIED: "55000",
    Rule.TIMEOUT: "57014",
    Rule.BUDGET_EXHAUSTED: "53400",
    Rule.AUDIT_UNAVAILABLE: "58030",
}


class Refusal:
    """What happened and what to send next, each in whole sentences.

    The session puts what is now true in the database between the two, and says when a ROLLBACK
    must come first. Both may quote the client's text, so they go to that client and to no log.
    """

    def __init__(
        self,
        rule: Rule,
        happened: str,
        advice: str,
        *,
        detail: str = "",
        position: int = 0,
        key: str = "",
        table: str = "",
    ) -> None:
        self.rule = rule
        self.happened = happened
        self.advice = advice
        self.detail = detail
        self.position = position
        self.table = table  # where the statement's first target is not the one
        self.key = key  # the policy's key that it rests on, where the rule alone does not tell
