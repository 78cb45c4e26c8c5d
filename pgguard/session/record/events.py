"""What a session tells the outside: plain counters to read, and a few events."""

from enum import Enum
from typing import Final

from mypy_extensions import mypyc_attr

from pgguard.policy.decide.principal import Principal
from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.session.record.attempt import Attempt, Outcome
from pgguard.sql.facts import Kind, Statement

BUCKET_SECONDS: Final = [0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0, 60.0, 300.0]
# A client hears of these as it does of a refusal, but they pass no judgement on what it sent.
CONNECTION_LOSSES: Final = (Rule.UPSTREAM_LOST, Rule.OUTCOME_UNKNOWN, Rule.RECOVERY_FAILED)


class Next(Enum):
    """What an agent should do about an error from Postgres."""

    FIX = "fix"
    STOP = "stop"
    RETRY = "retry"
    INSPECT = "inspect"


class Recovery(Enum):
    ROLLED_BACK = "rolled_back"  # pgguard rolled a failed transaction back
    SAVEPOINT = "savepoint"  # pgguard undid one failed read and kept the transaction
    FAILED = "failed"


class Activity(Enum):
    IDLE = "idle"
    ACTIVE = "active"  # a request is running outside any transaction of the client's
    IN_TRANSACTION = "in_transaction"
    FAILED = "failed"  # the transaction has failed and the client owns its recovery
    FENCED = "fenced"
    CLOSED = "closed"


class Count:
    def __init__(self) -> None:
        self.value = 0

    def add(self) -> None:
        self.value += 1


class Durations:
    """`counts` has one entry for each of BUCKET_SECONDS and one for the rest; not cumulative."""

    def __init__(self) -> None:
        self.counts = [Count() for _ in range(len(BUCKET_SECONDS) + 1)]
        self.seconds = 0.0

    def observe(self, seconds: float) -> None:
        self.seconds += seconds
        index = 0
        for bound in BUCKET_SECONDS:
            if seconds <= bound:
                break
            index += 1
        self.counts[index].value += 1


class Totals:
    """Shared by all the sessions of one profile, user and database."""

    def __init__(self) -> None:
        self.statements = {kind: Count() for kind in Kind}
        self.transactions = {outcome: Count() for outcome in Outcome}
        self.refusals = {rule: Count() for rule in Rule}
        self.observed_refusals = {rule: Count() for rule in Rule}
        self.errors = {step: Count() for step in Next}
        self.recoveries = {result: Count() for result in Recovery}
        self.unwatched_writes = Count()
        self.requests = Durations()
        self.transaction_durations = Durations()
        # The commonest, which are spared a look-up.
        self._reads = self.statements[Kind.READ]
        self._commits = self.transactions[Outcome.COMMITTED]

    def count_unwatched_write(self) -> None:
        self.unwatched_writes.add()

    def count_statement(self, kind: Kind) -> None:
        (self._reads if kind is Kind.READ else self.statements[kind]).add()

    def count_transaction(self, outcome: Outcome, seconds: float) -> None:
        (self._commits if outcome is Outcome.COMMITTED else self.transactions[outcome]).add()
        self.transaction_durations.observe(seconds)


class Login:
    """Who a session is. All text but `session_id` is the client's own."""

    def __init__(
        self,
        session_id: str,
        user: str,
        database: str,
        application_name: str,
        address: str,
        settings: dict[str, str] | None = None,
        search_path: str | None = None,
    ) -> None:
        self.session_id = session_id
        self.user = user
        self.database = database
        self.application_name = application_name
        self.address = address
        self.settings = settings or {}  # those of its startup packet
        self.search_path = search_path  # if the packet gave one
        self.principal = Principal(user)
        self.can_be_paused = False  # it has a subject, and its database a ledger
        self.is_own = False  # the proxy itself is the client, to apply approved work
        self.backend_pid = 0  # as the cancel key has it, which a pooler makes up

    def take_principal(self, principal: Principal, can_be_paused: bool) -> None:
        self.principal = principal
        self.can_be_paused = can_be_paused

    def note_own(self) -> None:
        self.is_own = True

    def take_cancel_key(self, key: bytes) -> None:
        self.backend_pid = int.from_bytes(key[:4])


class Vitals:
    """One session's current figures. The session writes them and telemetry reads them."""

    def __init__(self, login: Login, connected: float) -> None:
        self.login = login
        self.connected = connected
        self.profile = ""
        self.mode = ""
        self.policy_hash = ""
        self.activity = Activity.IDLE
        self.transaction_started = 0.0  # 0 when no transaction is open
        self.statements = 0
        self.refusals = 0
        self.errors = 0
        self.recoveries = 0
        self.rows_changed = 0  # in committed transactions

    def take_profile(self, profile: str, mode: str, policy_hash: str) -> None:
        self.profile = profile
        self.mode = mode
        self.policy_hash = policy_hash

    def show(self, activity: Activity, transaction_started: float) -> None:
        self.activity = activity
        self.transaction_started = transaction_started

    def count_statement(self) -> None:
        self.statements += 1

    def count_refusal(self, rule: Rule) -> None:
        if rule not in CONNECTION_LOSSES:
            self.refusals += 1

    def count_error(self) -> None:
        self.errors += 1

    def count_recovery(self) -> None:
        self.recoveries += 1

    def count_rows(self, rows: int) -> None:
        self.rows_changed += rows


class ActivitySnapshot:
    """What a session is doing. It is made when asked for, so that no message pays for it."""

    def __init__(
        self,
        attempt: Attempt,
        statement: Statement | None,
        due: list[Statement],
        running: bool,
        since: float,
        request: int,
        application_name: bytes,
    ) -> None:
        self.attempt = attempt
        self.statement = statement  # the last to start, even if its attempt has ended
        self.due = due  # the first of those that the server has not answered
        self.running = running  # the client is waiting for a reply
        self.since = since  # when it began to run, or to idle
        self.request = request
        self.application_name = application_name  # as it is set now


@mypyc_attr(allow_interpreted_subclasses=True)
class Observer:
    """Hears a session's events. This one ignores them; telemetry's subclass does not."""

    # Attempts end on the hot path, so they are announced only to an observer that asks.
    wants_attempts: bool = False
    wants_texts: bool = False
    requires_audit: bool = False

    def totals_for(self, vitals: Vitals) -> Totals:
        """Called when a session opens, and again whenever it takes a new profile."""
        return Totals()

    def audit_is_behind(self) -> bool:
        """Asked only if `requires_audit`."""
        return False

    def text_received(self, vitals: Vitals, text: bytes) -> None:
        """The SQL of a Query or a Parse, if `wants_texts`."""

    def attempt_ended(self, vitals: Vitals, attempt: Attempt) -> None:
        pass

    def refused(
        self, vitals: Vitals, refusal: Refusal, statement: Statement | None, attempt: Attempt
    ) -> None:
        """Also called in observe mode, for what would have been refused."""

    def approval_requested(self, vitals: Vitals, request: str, headline: str) -> None:
        """Once for each request, among all replicas. The headline has names and counts only."""

    def approval_used(self, vitals: Vitals, request: str) -> None:
        pass

    def replay_ended(self, vitals: Vitals, request: str, attempt: Attempt) -> None:
        """A transaction that named the request which it was to apply."""

    def wrote_unwatched(self, vitals: Vitals, table: str) -> None:
        """Under `journal = true`, whether or not the transaction was then let commit."""

    def recovered(self, vitals: Vitals, result: Recovery) -> None:
        pass
