"""The sessions that are open or have just closed, and the totals that they share."""

from collections import Counter, deque
from typing import Final, NamedTuple

from pgguard.session.record.events import Activity, Totals, Vitals
from pgguard.telemetry.names import shown

MAX_GROUPS: Final = 250
MAX_EXPORTED_SESSIONS: Final = 1000
LINGER_SECONDS: Final = 60.0
LONG_TRANSACTION_SECONDS: Final = 30.0

Labels = tuple[str, str, str]
OVERFLOW: Final = ("(other)", "(other)", "(other)")


class Group:
    """The sessions of one profile, user and database."""

    def __init__(self, labels: Labels) -> None:
        self.labels = labels
        self.totals = Totals()
        self.modes: set[str] = set()


class Sighting(NamedTuple):
    vitals: Vitals
    state: Activity
    transaction_age: float

    def stuck(self) -> bool:
        return (
            self.state is Activity.FAILED
            or self.state is Activity.FENCED
            or self.transaction_age >= LONG_TRANSACTION_SECONDS
        )

    def rank(self) -> tuple[int, float]:
        """Stuck sessions, longest first; then troubled, open and closed ones, newest first."""
        if self.stuck():
            return 0, -self.transaction_age
        if troubled(self.vitals):
            return 1, -self.vitals.connected
        return 3 if self.state is Activity.CLOSED else 2, -self.vitals.connected


def troubled(vitals: Vitals) -> bool:
    return bool(vitals.refusals or vitals.errors or vitals.recoveries)


class Roster:
    def __init__(self) -> None:
        self.groups: dict[Labels, Group] = {}
        self.open: dict[str, Vitals] = {}
        # Apart, so that a flood of short sessions cannot push out the one that went wrong.
        self._closed_troubled: deque[tuple[float, Vitals]] = deque()
        self._closed_calm: deque[tuple[float, Vitals]] = deque()
        self._forgotten_by_expiry: Counter[int] = Counter()

    def join(self, vitals: Vitals) -> Totals:
        labels = labels_of(vitals)
        if labels not in self.groups and len(self.groups) >= MAX_GROUPS:
            labels = OVERFLOW
        group = self.groups.get(labels)
        if group is None:
            group = self.groups[labels] = Group(labels)
        group.modes.add(vitals.mode)
        return group.totals

    def opened(self, vitals: Vitals) -> None:
        self.open[vitals.login.session_id] = vitals

    def closed(self, vitals: Vitals, now: float) -> None:
        if self.open.pop(vitals.login.session_id, None) is None:
            return
        lingering = self._closed_troubled if troubled(vitals) else self._closed_calm
        lingering.append((now + LINGER_SECONDS, vitals))
        if len(lingering) > MAX_EXPORTED_SESSIONS:
            expiry = int(lingering.popleft()[0])
            if expiry not in self._forgotten_by_expiry:
                self._expire(now)
            self._forgotten_by_expiry[expiry] += 1

    def open_by_group(self) -> Counter[Labels]:
        by_labels = Counter(map(labels_of, self.open.values()))
        counts: Counter[Labels] = Counter()
        for labels, count in by_labels.items():
            counts[labels if labels in self.groups else OVERFLOW] += count
        return counts

    def sightings(self, now: float) -> tuple[list[Sighting], int]:
        """The sessions most worth seeing, and how many others there are."""
        self._expire(now)
        found = [
            Sighting(vitals, vitals.activity, transaction_age(vitals, now))
            for vitals in self.open.values()
        ]
        for lingering in (self._closed_troubled, self._closed_calm):
            found += [Sighting(vitals, Activity.CLOSED, 0.0) for _, vitals in lingering]
        found.sort(key=Sighting.rank)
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
