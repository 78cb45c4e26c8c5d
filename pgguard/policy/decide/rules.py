"""A profile in the form that sessions consult on every statement."""

from enum import Enum

from pgguard.policy.decide.exemptions import AutocommitTables
from pgguard.policy.decide.limits import limits_of
from pgguard.policy.decide.permissions import Permissions
from pgguard.policy.file.model import Profile, file_key
from pgguard.sql.facts import Statement


class Autocommit(Enum):
    REFUSE = "refuse"
    SINGLE = "single"
    ALLOW = "allow"


def judges_every_commit(profile: Profile) -> bool:
    """Even a plain read can write, through a view."""
    weighs_losses = profile.destructive != "allow" and not profile.read_only
    by_counts = profile.max_rows_changed or profile.checks or profile.journal
    return bool(weighs_losses or by_counts or profile.asks)


def guards_every_write(profile: Profile) -> bool:
    by_ledger = profile.duplicate_window or profile.require_key
    by_mode = profile.isolation or profile.read_only or profile.temporary_objects
    return bool(by_ledger or by_mode or judges_every_commit(profile))


def keys_that_hold_commits(profile: Profile) -> list[str]:
    """The profile's keys that, each by itself, have pgguard watch every write's commit."""
    bare = Profile(name=profile.name)
    return [
        file_key(name)
        for name in sorted(profile.model_fields_set)
        if guards_every_write(bare.model_copy(update={name: getattr(profile, name)}))
    ]


class Rules:
    """Durations that are off are 0, and caps that are off are -1."""

    def __init__(self, profile: Profile, policy_hash: str = "") -> None:
        self.profile = profile
        self.limits = limits_of(profile).encode()
        self.name: str = profile.name
        self.policy_hash = policy_hash
        self.mode: str = profile.mode
        self.enforcing = profile.mode == "enforce"
        self.guards_writes = guards_every_write(profile)
        self.guards_all = judges_every_commit(profile)
        self.asks: bool = profile.asks
        self.journals: bool = profile.journal
        self.has_window = bool(profile.duplicate_window)
        self.has_checks = bool(profile.checks)
        self.gathers = self.guards_all or self.has_window  # evidence, at each commit
        self.weighs_losses = self.guards_all and (self.asks or profile.destructive != "allow")
        self.compares_work = self.asks or self.has_window  # it wants every write's identity
        self.reads_work = self.asks  # and also its text and parameters
        self.permissions = Permissions(profile, self.guards_writes, self.guards_all)
        self.read_only = self.permissions.read_only
        self.autocommit = Autocommit(profile.autocommit_writes)
        self.has_routines = bool(profile.routines)
        self.exempts = bool(profile.autocommit_tables)
        self._autocommit_tables = AutocommitTables(profile)
        self.refuses_phantoms = profile.phantom_transactions == "refuse" and not self.read_only
        self.admits_temporary: bool = profile.temporary_objects
        self.pins_settings = bool(profile.settings)
        identifies = bool(profile.issuer or profile.settings or profile.audit_settings)
        self.pins_principal = self.enforcing and identifies
        self.pins = bool(profile.search_path or profile.lock_timeout) or self.pins_principal

        self.recovers = profile.recovery != "off"
        self.saves_reads = self.enforcing and profile.recovery == "savepoint"
        self.savepoint_grace: float = profile.savepoint_grace
        self.failed_commit_raises = profile.failed_commit == "error"
        self.annotates = self.enforcing and profile.annotate_errors

        self.require_key: bool = profile.require_key
        self.max_rows_returned: int = profile.max_rows_returned or -1
        self.max_bytes_returned: int = int(profile.max_bytes_returned or -1)
        self.caps_results = self.max_rows_returned >= 0 or self.max_bytes_returned >= 0
        self.isolates = profile.isolation is not None

        self.statement_timeout = profile.statement_timeout or 0.0
        self.transaction_timeout = profile.transaction_timeout or 0.0
        self.idle_timeout = profile.idle_in_transaction_timeout or 0.0
        self.retry_attempts = profile.retry_attempts or 0
        self.retry_elapsed = profile.retry_elapsed or 0.0
        self.retry_cooldown: float = profile.retry_cooldown

        self.times_statements = bool(self.statement_timeout or self.transaction_timeout)
        self.timed = self.times_statements or bool(self.idle_timeout)
        self.budgeted = bool(self.retry_attempts or self.retry_elapsed)
        # pgguard may stop a statement that is running, so no commit can be queued behind one.
        self.interrupts = self.caps_results or self.times_statements
        # Any transaction may need statements of pgguard's own.
        self.intervenes = self.guards_writes or self.interrupts or self.pins
        # Statements can take the short cut in session/client/express.py.
        self.express = self.enforcing and not (self.intervenes or self.saves_reads)

    def exempts_table(self, quoted_name: str) -> bool:
        return self.exempts and self._autocommit_tables.hold(quoted_name)

    def is_exempt(self, statement: Statement) -> bool:
        """From the transaction rule, require_key, duplicate_window and the retry budget."""
        return self.exempts and self._autocommit_tables.cover(statement)
