"""The data behind the status page."""

import re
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
from pgguard.telemetry.happenings import Group, Happenings
from pgguard.telemetry.health import Health, UpstreamHealth
from pgguard.telemetry.names import agent, shown
from pgguard.telemetry.roster import Roster, Sighting
from pgguard.telemetry.suspects import Suspect, link

FORMAT_VERSION: Final = 1
MAX_EVENTS: Final = 100
ENTRIES_PER_PIECE: Final = 25
MAX_PID: Final = 4_194_304  # Linux's. A pooler makes up a random one.
MAX_CAUSE_LENGTH: Final = 1000
_CONCERNS: Final = {"blocking": 0, "blocked": 1, "holding": 2, "waiting": 3, None: 4}
# What a message quotes from a file, unless it is one plain word.
_QUOTED: Final = re.compile(r"""(?<!\w)(?:(['"])[\w.*?-]*\1(?!['"])|(?P<secret>['"].*['"]))""")


class Event(NamedTuple):
    at: float
    login: Login
    profile: str
    type: str  # refusal, observed_refusal or recovery
    name: str  # the rule, or the recovery's result
    sql: str | None


class Status:
    def __init__(self, health: Health, roster: Roster, console_url: str | None) -> None:
        self.console_url = console_url
        self.happenings = Happenings()
        self.health = health
        self.roster = roster
        self.events: deque[Event] = deque(maxlen=MAX_EVENTS)

    def document(self, now: float) -> Iterator[bytes]:
        """Yields one JSON object in small pieces, so that sessions can run between them."""
        sightings, omitted = self.roster.sightings(now)
        policy = self.health.policy
        yield b""  # ranking the sessions was a piece of work by itself
        sessions: list[tuple[Sighting, Suspect]] = []
        for seen in sightings:
            sessions.append((seen, suspect_of(seen, now)))
            if not len(sessions) % ENTRIES_PER_PIECE:
                yield b""
        link([suspect for _, suspect in sessions])
        sessions.sort(key=lambda each: (_CONCERNS[each[1].concern], -each[1].victims))
        yield b""
        yield to_json(self.overview(now, omitted)).removesuffix("}").encode()
        yield from array("profiles", map(profile_entry, policy.profiles if policy else ()))
        yield from array("events", map(event_entry, list(reversed(self.events))))
        yield from array("event_groups", map(group_entry, self.happenings.newest_first()))
        yield from array("sessions", (session_entry(*each, now) for each in sessions))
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
        sums.update(sessions=len(self.roster.open), refusals=0, observed_refusals=0, recoveries=0)
        sums["rejected_logins"] = self.health.rejections.total()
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
        *(upstream.problem for upstream in health.upstreams),
        *(
            f"Postgres at {host.name} is down ({host.cause})"
            for upstream in health.upstreams
            for host in upstream.hosts
            if host.cause and upstream.reachable
        ),
        *(f"the login of --probe-dsn fails at {host}" for host in health.probe_login_fails_at),
        health.reload_failure
        and "the last reload failed, so the previous files are in force: "
        + without_quotations(health.reload_failure),
        audit and audit.failing and "the audit log cannot be written",
        audit and audit.dropped and f"the audit log has lost {audit.dropped} lines",
    ]
    return [problem for problem in found if problem and isinstance(problem, str)]


def without_quotations(message: str) -> str:
    """A check's SQL may hold a secret, and the page has no login."""
    return _QUOTED.sub(lambda found: "…" if found["secret"] else found[0], message)[
        :MAX_CAUSE_LENGTH
    ]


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


def group_entry(group: Group) -> dict[str, object]:
    return {
        **group.what._asdict(),
        "agent": group.who._asdict(),
        "count": group.count,
        "first_at": timestamp(group.first),
        "last_at": timestamp(group.last),
        "first_cause": group.is_first_cause,
        "session": group.session,
        "rows_changed": group.rows,
    }


def suspect_of(seen: Sighting, now: float) -> Suspect:
    login = seen.vitals.login
    place = seen.member.server, login.database
    return Suspect(login.session_id, place, seen.state, seen.member.look(), now)


def session_entry(seen: Sighting, suspect: Suspect, now: float) -> dict[str, object]:
    vitals, glimpse = seen.vitals, suspect.glimpse
    pid = vitals.login.backend_pid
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
        "rules": seen.member.refused_by,
        "server": "{}:{}".format(*seen.member.server),
        "backend_pid": pid if 0 < pid <= MAX_PID else None,
        "application_name": shown(glimpse.application_name.decode(errors="replace")),
        "running": glimpse.running,
        "state_seconds": round(max(now - glimpse.since, 0.0), 3),
        "last_statement": suspect.statement and suspect.statement.redacted,
        "last_write": suspect.last_write and suspect.last_write.redacted,
        "holds": suspect.holds,
        "concern": suspect.concern,
        "likely_blocks": suspect.victims,
        "likely_blocked_by": suspect.blocker and suspect.blocker.session,
    }
