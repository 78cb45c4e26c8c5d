"""A profile in the form that sessions consult on every statement."""

from enum import Enum

from pgguard.policy.decide.permissions import Permissions
from pgguard.policy.file.model import Check, Profile


class Autocommit(Enum):
    REFUSE = "refuse"
    SINGLE = "single"
    ALLOW = "allow"


class Rules:
    """Durations that are off are 0, and caps that are off are -1."""

    def __init__(self, profile: Profile, policy_hash: str = "") -> None:
        self.name: str = profile.name
        self.policy_hash = policy_hash
        self.mode: str = profile.mode
        self.enforcing = profile.mode == "enforce"
        self.permissions = Permissions(profile)
        self.read_only = self.permissions.read_only
        self.autocommit = Autocommit(profile.autocommit_writes)
        self.has_routines = bool(profile.routines)

        self.recovers = profile.recovery != "off"
        self.guards_reads = self.enforcing and profile.recovery == "savepoint"
        self.savepoint_grace: float = profile.savepoint_grace
        self.failed_commit_raises = profile.failed_commit == "error"
        self.annotates = self.enforcing and profile.annotate_errors

        self.require_key: bool = profile.require_key
        self.duplicate_window = profile.duplicate_window or 0.0
        self.checks: tuple[Check, ...] = tuple(profile.checks)
        self.max_rows_changed = _cap(profile.max_rows_changed)
        self.max_rows_returned = _cap(profile.max_rows_returned)

        self.statement_timeout = profile.statement_timeout or 0.0
        self.transaction_timeout = profile.transaction_timeout or 0.0
        self.idle_timeout = profile.idle_in_transaction_timeout or 0.0
        self.retry_attempts = profile.retry_attempts or 0
        self.retry_elapsed = profile.retry_elapsed or 0.0
        self.retry_cooldown: float = profile.retry_cooldown

        self.timed = bool(self.statement_timeout or self.transaction_timeout or self.idle_timeout)
        self.budgeted = bool(self.retry_attempts or self.retry_elapsed)
        # The server is asked what each transaction changed.
        self.surveys = bool(self.checks) or self.max_rows_changed >= 0
        self.repeatable = any(check.unchanged for check in self.checks)
        # pgguard may stop a statement that is running, so no commit can be queued behind one.
        self.interrupts = self.enforcing and bool(
            self.max_rows_returned >= 0 or self.statement_timeout or self.transaction_timeout
        )
        # Any transaction may need statements of pgguard's own.
        self.intervenes = bool(
            self.read_only
            or self.surveys
            or self.interrupts
            or self.require_key
            or self.duplicate_window
        )


def _cap(limit: int | None) -> int:
    return -1 if limit is None else limit
