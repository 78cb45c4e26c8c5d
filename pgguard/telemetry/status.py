"""The data behind the status page."""

from collections import Counter, deque
from collections.abc import Iterator
from typing import Final, NamedTuple

from pgguard import __version__
from pgguard.policy.model import Policy, Profile
from pgguard.session.attempt import Outcome, timestamp
from pgguard.session.events import Login
from pgguard.telemetry.audit import to_json
from pgguard.telemetry.health import Health
from pgguard.telemetry.names import agent
from pgguard.telemetry.roster import Roster, Sighting

FORMAT_VERSION: Final = 1
MAX_EVENTS: Final = 100
SESSIONS_PER_PIECE: Final = 100


class Event(NamedTuple):
    at: float
    login: Login
    profile: str
    type: str  # refusal, observed_refusal or recovery
    name: str  # the rule, or the recovery's result
    sql: str | None


class Status:
    def __init__(self, health: Health, roster: Roster) -> None:
        self.health = health
        self.roster = roster
        self.events: deque[Event] = deque(maxlen=MAX_EVENTS)

    def document(self, now: float) -> Iterator[bytes]:
        """Yields one JSON object in small pieces, so that sessions can run between them."""
        sightings, omitted = self.roster.sightings(now)
        yield b""
        head = to_json({**self.overview(now), "sessions_omitted": omitted})
        yield (head.removesuffix("}") + ',"sessions":[').encode()
        for start in range(0, len(sightings), SESSIONS_PER_PIECE):
            rows = (
                to_json(session(seen)) for seen in sightings[start : start + SESSIONS_PER_PIECE]
            )
            yield (("," if start else "") + ",".join(rows)).encode()
        yield b"]}\n"

    def overview(self, now: float) -> dict[str, object]:
        health = self.health
        return {
            "version": FORMAT_VERSION,
            "pgguard": __version__,
            "now": timestamp(now),
            "started_at": timestamp(health.started),
            "ready": health.unready_because() is None,
            "problems": problems(health),
            "totals": self.totals(),
            "policy": health.policy and policy(health.policy, health.policy_loaded),
            "events": [event(happened) for happened in reversed(self.events)],
        }

    def totals(self) -> dict[str, int]:
        sums = Counter({outcome.value: 0 for outcome in Outcome})
        sums.update(sessions=len(self.roster.open), refusals=0, observed_refusals=0, recoveries=0)
        for group in self.roster.groups.values():
            totals = group.totals
            for outcome, count in totals.transactions.items():
                sums[outcome.value] += count.value
            for name in ("refusals", "observed_refusals", "recoveries"):
                sums[name] += sum(count.value for count in getattr(totals, name).values())
        return sums


def problems(health: Health) -> list[str]:
    audit = health.audit
    found = [
        health.unready_because(),
        health.reload_failing and "the last reload failed, so the previous files are in force",
        audit and audit.failing and "the audit log cannot be written",
        audit and audit.dropped and f"the audit log has lost {audit.dropped} lines",
    ]
    return [problem for problem in found if isinstance(problem, str)]


def policy(in_force: Policy, loaded: float) -> dict[str, object]:
    profiles = [
        {"name": profile.name, "mode": profile.mode, "description": description(profile)}
        for profile in in_force.profiles
    ]
    return {"hash": in_force.hash, "loaded_at": timestamp(loaded), "profiles": profiles}


def description(profile: Profile) -> list[str]:
    """A check's SQL may hold literals, so only its name is shown."""
    settings = profile.model_dump(exclude={"name", "mode", "checks"}, exclude_none=True)
    return [
        *(f"{key} = {to_json(value)}" for key, value in settings.items()),
        *(f"check: {check.name}" for check in profile.checks),
    ]


def event(happened: Event) -> dict[str, object]:
    return {
        "at": timestamp(happened.at),
        "type": happened.type,
        "name": happened.name,
        "session": happened.login.session_id,
        "profile": happened.profile,
        "agent": agent(happened.login),
        "sql": happened.sql,
    }


def session(seen: Sighting) -> dict[str, object]:
    vitals = seen.vitals
    return {
        "session": vitals.login.session_id,
        "agent": agent(vitals.login),
        "profile": vitals.profile,
        "mode": vitals.mode,
        "connected_at": timestamp(vitals.connected),
        "state": seen.state.value,
        "stuck": seen.stuck(),
        "transaction_age_seconds": round(seen.transaction_age, 3),
        "statements": vitals.statements,
        "refusals": vitals.refusals,
        "errors": vitals.errors,
        "recoveries": vitals.recoveries,
        "rows_changed": vitals.rows_changed,
    }
