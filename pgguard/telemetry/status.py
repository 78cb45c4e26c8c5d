"""The data behind the status page."""

from collections import Counter, deque
from collections.abc import Iterator
from itertools import islice
from typing import Final, NamedTuple

from pgguard import __version__
from pgguard.policy.file.model import Profile
from pgguard.policy.review.sentences import describe
from pgguard.session.record.attempt import Outcome, timestamp
from pgguard.session.record.events import Login
from pgguard.telemetry.audit import to_json
from pgguard.telemetry.health import Health, UpstreamHealth
from pgguard.telemetry.names import agent
from pgguard.telemetry.roster import Roster, Sighting

FORMAT_VERSION: Final = 1
MAX_EVENTS: Final = 100
ENTRIES_PER_PIECE: Final = 50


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
        policy = self.health.policy
        yield b""  # ranking the sessions was a piece of work by itself
        yield to_json(self.overview(now, omitted)).removesuffix("}").encode()
        yield from array("profiles", map(profile_entry, policy.profiles if policy else ()))
        yield from array("events", map(event_entry, list(reversed(self.events))))
        yield from array("sessions", map(session_entry, sightings))
        yield b"}\n"

    def overview(self, now: float, omitted: int) -> dict[str, object]:
        health = self.health
        return {
            "version": FORMAT_VERSION,
            "pgguard": __version__,
            "now": timestamp(now),
            "started_at": timestamp(health.started),
            "ready": health.unready_because() is None,
            "problems": problems(health),
            "upstreams": [upstream_entry(upstream) for upstream in health.upstreams],
            "totals": self.totals(),
            "policy_hash": health.policy and health.policy.hash,
            "policy_loaded_at": timestamp(health.policy_loaded),
            "sessions_omitted": omitted,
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
        health.draining and "draining",
        not health.upstreams and "Postgres has not been checked yet",
        *(upstream.problem or None for upstream in health.upstreams),
        *(
            f"Postgres at {host.name} is down ({host.cause})"
            for upstream in health.upstreams
            for host in upstream.hosts
            if host.cause and upstream.reachable
        ),
        *(f"the login of --probe-dsn fails at {host}" for host in health.probe_login_fails_at),
        health.reload_failing and "the last reload failed, so the previous files are in force",
        audit and audit.failing and "the audit log cannot be written",
        audit and audit.dropped and f"the audit log has lost {audit.dropped} lines",
    ]
    return [problem for problem in found if isinstance(problem, str)]


def array(key: str, entries: Iterator[dict[str, object]]) -> Iterator[bytes]:
    yield f',"{key}":['.encode()
    separator = ""
    while piece := list(islice(entries, ENTRIES_PER_PIECE)):
        yield (separator + ",".join(map(to_json, piece))).encode()
        separator = ","
    yield b"]"


def upstream_entry(upstream: UpstreamHealth) -> dict[str, object]:
    hosts = [
        {"host": host.name, "state": host.state, "cause": host.cause or None}
        for host in upstream.hosts
    ]
    return {"upstream": upstream.name, "usable": upstream.usable, "hosts": hosts}


def profile_entry(profile: Profile) -> dict[str, object]:
    description = describe(profile, with_sql=False)
    return {"name": profile.name, "mode": profile.mode, "description": description}


def event_entry(happened: Event) -> dict[str, object]:
    return {
        "at": timestamp(happened.at),
        "type": happened.type,
        "name": happened.name,
        "session": happened.login.session_id,
        "profile": happened.profile,
        "agent": agent(happened.login),
        "sql": happened.sql,
    }


def session_entry(seen: Sighting) -> dict[str, object]:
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
