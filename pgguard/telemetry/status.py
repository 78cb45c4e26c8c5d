"""The data behind the status page."""

from collections import Counter, deque
from collections.abc import Iterator
from itertools import islice
from typing import Final, NamedTuple

from pgguard import __version__
from pgguard.policy.file.model import Profile
from pgguard.policy.review.sentences import describe
from pgguard.session.record.attempt import Outcome, timestamp
from pgguard.session.record.events import CONNECTION_LOSSES, Login
from pgguard.telemetry import status_sessions
from pgguard.telemetry.audit import to_json
from pgguard.telemetry.event_totals import EventTotal, EventTotals, Example, Occurrences
from pgguard.telemetry.health import Health, UpstreamHealth
from pgguard.telemetry.lock_monitor import Answer
from pgguard.telemetry.lost_connections import Loss, LostConnections
from pgguard.telemetry.names import agent
from pgguard.telemetry.sessions import SessionRegistry
from pgguard.telemetry.status_sessions import LockView, SessionRow

FORMAT_VERSION: Final = 1
MAX_EVENTS: Final = 100
ENTRIES_PER_PIECE: Final = 25


class Event(NamedTuple):
    at: float
    login: Login
    profile: str
    type: str  # refusal, observed_refusal or recovery
    name: str  # the rule, or the recovery's result
    sql: str | None


class Status:
    def __init__(self, health: Health, registry: SessionRegistry, console_url: str | None) -> None:
        self.console_url = console_url
        self.event_totals = EventTotals()
        self.lost = LostConnections()
        self.health = health
        self.registry = registry
        self.events: deque[Event] = deque(maxlen=MAX_EVENTS)

    def document(self, answers: list[Answer], now: float) -> Iterator[bytes]:
        """Yields one JSON object in small pieces, so that sessions can run between them."""
        locks = LockView(answers, self.registry)
        statuses, omitted = self.registry.most_urgent(now, locks.backends)
        policy = self.health.policy
        yield b""  # ranking the sessions was a piece of work by itself
        rows = []
        for status in statuses:
            rows.append(SessionRow(status, locks, now))
            if not len(rows) % ENTRIES_PER_PIECE:
                yield b""
        rows.sort(key=SessionRow.rank)
        yield b""
        totals = self.event_totals.largest_first()
        examples = [(total, each) for total in totals for each in total.examples.values()]
        examples.sort(key=lambda pair: -pair[1].last)
        yield to_json(self.overview(now, omitted)).removesuffix("}").encode()
        yield from array("profiles", map(profile_entry, policy.profiles if policy else ()))
        yield from array("events", map(event_entry, list(reversed(self.events))))
        yield from array("event_totals", map(total_entry, totals))
        yield from array("event_groups", (group_entry(*pair) for pair in examples))
        yield from array("lost_connections", map(loss_entry, self.lost.largest_first()))
        yield from array("lock_waits", locks.entries())
        yield from array("sessions", status_sessions.entries(rows))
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
            "console_url": self.console_url,
            "totals": self.totals(),
            "policy_hash": health.policy and health.policy.hash,
            "policy_loaded_at": timestamp(health.policy_loaded),
            "sessions_omitted": omitted,
        }

    def totals(self) -> dict[str, int]:
        sums = Counter({outcome.value: 0 for outcome in Outcome})
        sums.update(sessions=len(self.registry.open), refusals=0, observed_refusals=0, recoveries=0)
        sums["rejected_logins"] = self.health.rejections.total()
        sums["lost_connections"] = sum(loss.count for loss in self.lost.largest_first())
        for group in self.registry.groups.values():
            totals = group.totals
            for outcome, count in totals.transactions.items():
                sums[outcome.value] += count.value
            for name in ("refusals", "observed_refusals", "recoveries"):
                counts = getattr(totals, name).items()
                sums[name] += sum(n.value for key, n in counts if key not in CONNECTION_LOSSES)
        return sums


def problems(health: Health) -> list[str]:
    audit = health.audit
    found = [
        health.draining and "draining",
        not health.upstreams and "Postgres has not been checked yet",
        *(upstream.problem for upstream in health.upstreams),
        *(
            f"Postgres at {host.name} is down ({host.cause})"
            for upstream in health.upstreams
            for host in upstream.hosts
            if host.cause and upstream.reachable
        ),
        *(f"the login of --probe-dsn fails at {host}" for host in health.probe_login_fails_at),
        health.reload_failure
        and "the last reload failed, so the previous files are in force: " + health.reload_failure,
        audit and audit.failing and "the audit log cannot be written",
        audit and audit.dropped and f"the audit log has lost {audit.dropped} lines",
    ]
    return [problem for problem in found if problem and isinstance(problem, str)]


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


def total_entry(total: EventTotal) -> dict[str, object]:
    return {"type": total.type, "name": total.name, "agent": total.who._asdict(), **counted(total)}


def group_entry(total: EventTotal, example: Example) -> dict[str, object]:
    return {
        **example.what._asdict(),
        "agent": total.who._asdict(),
        **counted(example),
        "first_cause": example.is_first_cause,
        "session": example.session,
        "rows_changed": example.rows,
    }


def loss_entry(loss: Loss) -> dict[str, object]:
    return {"server": loss.server, "cause": loss.cause, "agents": loss.agents, **counted(loss)}


def counted(each: Occurrences | Loss) -> dict[str, object]:
    return {"count": each.count, "first_at": timestamp(each.first), "last_at": timestamp(each.last)}
