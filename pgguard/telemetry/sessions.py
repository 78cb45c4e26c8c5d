"""The sessions that are open or have just closed, and the totals that they share."""

from collections import Counter, deque
from collections.abc import Callable, Container
from typing import Final, NamedTuple

from pgguard.policy.decide.refusal import Rule
from pgguard.session.record.attempt import Attempt
from pgguard.session.record.events import Activity, ActivitySnapshot, Totals, Vitals
from pgguard.telemetry.names import shown
from pgguard.telemetry.tracing import traceparent_in

MAX_GROUPS: Final = 250
MAX_EXPORTED_SESSIONS: Final = 1000
LINGER_SECONDS: Final = 60.0
LONG_TRANSACTION_SECONDS: Final = 30.0

Labels = tuple[str, str, str]
OVERFLOW: Final = ("(other)", "(other)", "(other)")
_NO_ATTEMPT: Final = Attempt("", 0)


class LabelGroup:
    """The sessions of one profile, user and database."""

    def __init__(self, labels: Labels) -> None:
        self.labels = labels
        self.totals = Totals()
        self.modes: set[str] = set()


class TrackedSession:
    """A session. `snapshot` asks it what it is doing, so that it need keep nothing up to date."""

    def __init__(
        self, vitals: Vitals, snapshot: Callable[[], ActivitySnapshot], server: tuple[str, int]
    ) -> None:
        self.vitals = vitals
        self.snapshot = snapshot
        self.server = server
        self.refused_by: tuple[str, ...] = ()
        self.lost_by: Rule | None = None
        self._traceparent: str | None = None
        self._traced_request = 0  # in which an attempt has taken that parent

    def note_refusal(self, rule: str) -> None:
        if rule not in self.refused_by:
            self.refused_by += (rule,)

    def is_troubled(self) -> bool:
        vitals = self.vitals
        in_doubt = self.lost_by is Rule.OUTCOME_UNKNOWN
        return bool(vitals.refusals or vitals.errors or vitals.recoveries or in_doubt)

    def note_text(self, text: bytes) -> None:
        if self._traced_request or self._traceparent is None:
            self._traceparent, self._traced_request = traceparent_in(text), 0

    def take_traceparent(self) -> str | None:
        """One Query can hold several transactions, and its comment speaks for them all."""
        request = self.snapshot().request
        if self._traced_request not in (0, request):
            self._traceparent = None
        self._traced_request = request
        return self._traceparent

    def detach(self, now: float) -> None:
        last = self.snapshot()
        ended = ActivitySnapshot(
            _NO_ATTEMPT, last.statement, [], False, now, 0, last.application_name
        )
        self.snapshot = lambda: ended


class SessionStatus(NamedTuple):
    tracked: TrackedSession
    state: Activity
    transaction_age: float

    @property
    def vitals(self) -> Vitals:
        return self.tracked.vitals

    def stuck(self) -> bool:
        return (
            self.state is Activity.FAILED
            or self.state is Activity.FENCED
            or self.transaction_age >= LONG_TRANSACTION_SECONDS
        )

    def rank(self) -> tuple[int, float]:
        """Stuck sessions, longest first; then troubled, busy, idle and closed ones."""
        if self.stuck():
            return 0, -self.transaction_age
        if self.tracked.is_troubled():
            return 1, -self.vitals.connected
        if self.state is Activity.IN_TRANSACTION or self.state is Activity.ACTIVE:
            return 2, -self.transaction_age
        return 4 if self.state is Activity.CLOSED else 3, -self.vitals.connected


class SessionRegistry:
    def __init__(self) -> None:
        self.groups: dict[Labels, LabelGroup] = {}
        self._logins: set[tuple[str, str]] = set()
        self.open: dict[str, TrackedSession] = {}
        # Apart, so that a flood of short sessions cannot push out the one that went wrong.
        self._closed_troubled: deque[tuple[float, TrackedSession]] = deque()
        self._closed_calm: deque[tuple[float, TrackedSession]] = deque()
        self._forgotten_by_expiry: Counter[int] = Counter()

    def join(self, vitals: Vitals) -> Totals:
        labels = labels_of(vitals)
        if labels not in self.groups and len(self.groups) >= MAX_GROUPS:
            labels = OVERFLOW
        group = self.groups.get(labels)
        if group is None:
            group = self.groups[labels] = LabelGroup(labels)
            self._logins.add(labels[1:])
        group.modes.add(vitals.mode)
        return group.totals

    def has_seen(self, user: str, database: str) -> bool:
        return (user, database) in self._logins

    def opened(self, tracked: TrackedSession) -> None:
        self.open[tracked.vitals.login.session_id] = tracked

    def closed(self, vitals: Vitals, now: float) -> None:
        tracked = self.open.pop(vitals.login.session_id, None)
        if tracked is None:
            return
        tracked.detach(now)
        lingering = self._closed_troubled if tracked.is_troubled() else self._closed_calm
        lingering.append((now + LINGER_SECONDS, tracked))
        if len(lingering) > MAX_EXPORTED_SESSIONS:
            expiry = int(lingering.popleft()[0])
            if expiry not in self._forgotten_by_expiry:
                self._expire(now)
            self._forgotten_by_expiry[expiry] += 1

    def open_by_group(self) -> Counter[Labels]:
        by_labels = Counter(labels_of(tracked.vitals) for tracked in self.open.values())
        counts: Counter[Labels] = Counter()
        for labels, count in by_labels.items():
            counts[labels if labels in self.groups else OVERFLOW] += count
        return counts

    def most_urgent(
        self, now: float, first: Container[str] = ()
    ) -> tuple[list[SessionStatus], int]:
        """The sessions most worth seeing, and how many others there are. `first` has ids."""
        self._expire(now)
        found = [
            SessionStatus(tracked, tracked.vitals.activity, transaction_age(tracked.vitals, now))
            for tracked in self.open.values()
        ]
        for lingering in (self._closed_troubled, self._closed_calm):
            found += [SessionStatus(tracked, Activity.CLOSED, 0.0) for _, tracked in lingering]
        found.sort(key=SessionStatus.rank)
        if first:
            found.sort(key=lambda status: status.vitals.login.session_id not in first)
        kept = found[:MAX_EXPORTED_SESSIONS]
        return kept, len(found) - len(kept) + self._forgotten_by_expiry.total()

    def _expire(self, now: float) -> None:
        for lingering in (self._closed_troubled, self._closed_calm):
            while lingering and lingering[0][0] <= now:
                lingering.popleft()
        for second in [second for second in self._forgotten_by_expiry if second <= now]:
            del self._forgotten_by_expiry[second]


def labels_of(vitals: Vitals) -> Labels:
    return vitals.profile, shown(vitals.login.user), shown(vitals.login.database)


def transaction_age(vitals: Vitals, now: float) -> float:
    return max(0.0, now - vitals.transaction_started) if vitals.transaction_started else 0.0
