"""Reads the sessions' plain counters at scrape time, in Prometheus's text format."""

from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, chain, islice
from typing import Final, NamedTuple

from prometheus_client import PROCESS_COLLECTOR, Metric, generate_latest
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from pgguard import __version__
from pgguard.session.record.events import BUCKET_SECONDS, Durations, Totals
from pgguard.telemetry import logs
from pgguard.telemetry.approvals import Approvals, Backlog
from pgguard.telemetry.health import Health
from pgguard.telemetry.names import shown
from pgguard.telemetry.sessions import LabelGroup, SessionRegistry, SessionStatus

SAMPLES_PER_PIECE: Final = 100
BOUNDS: Final = (*(str(float(bound)) for bound in BUCKET_SECONDS), "+Inf")

Labels = dict[str, str]


class Point(NamedTuple):
    value: float
    labels: Labels
    suffix: str = ""


class Family(NamedTuple):
    """`name` leaves out the `pgguard_` in front and, for a counter, the `_total` behind."""

    name: str
    kind: str
    help: str
    points: Iterable[Point]


class Piece(Collector):
    """Part of one family, in the shape that the client library encodes."""

    def __init__(self, family: Family, points: list[Point]) -> None:
        name = f"pgguard_{family.name}"
        self.metric = Metric(name, family.help, family.kind)
        if family.kind == "counter":
            name += "_total"
        self.metric.samples = [Sample(name + p.suffix, p.labels, p.value) for p in points]

    def collect(self) -> list[Metric]:
        return [self.metric]


def exposition(health: Health, registry: SessionRegistry, now: float) -> Iterator[bytes]:
    """Yields small pieces, so that the caller can let sessions run between them."""
    statuses, omitted = registry.most_urgent(now)
    for family in chain(replica(health, omitted), by_group(registry), by_session(statuses)):
        points = iter(family.points)
        yield generate_latest(Piece(family, list(islice(points, SAMPLES_PER_PIECE))))
        while more := list(islice(points, SAMPLES_PER_PIECE)):
            _help, _type, samples = generate_latest(Piece(family, more)).split(b"\n", 2)
            yield samples
    yield generate_latest(PROCESS_COLLECTOR)


def replica(health: Health, omitted: int) -> Iterator[Family]:
    def gauge(name: str, text: str, value: float, **labels: str) -> Family:
        return Family(name, "gauge", text, [Point(value, labels)])

    def counter(name: str, text: str, value: float) -> Family:
        return Family(name, "counter", text, [Point(value, {})])

    yield gauge("build_info", "The version of pgguard.", 1, version=__version__)
    if health.policy is not None:
        yield gauge("policy_info", "The policy in force.", 1, hash=health.policy.hash)
    yield gauge("last_reload_successful", "0 after a failed reload.", not health.reload_failure)
    yield counter("reload_failures", "Reloads that kept the old files.", health.reload_failures)
    yield gauge("upstream_reachable", "1 if Postgres last took logins.", health.reachable)
    usable: dict[str, bool] = {}
    for upstream in health.upstreams:  # two URLs can name the same hosts
        usable[upstream.name] = usable.get(upstream.name, True) and upstream.usable
    yield Family(
        "upstream_usable",
        "gauge",
        "1 if a host of the right kind takes logins.",
        [Point(value, {"upstream": name}) for name, value in usable.items()],
    )
    hosts = {host.name: host.state for upstream in health.upstreams for host in upstream.hosts}
    yield Family(
        "upstream_host_state",
        "gauge",
        "What a host was last found to be.",
        [Point(1, {"host": name, "state": state}) for name, state in hosts.items()],
    )
    yield gauge("draining", "1 once shutdown has begun.", health.draining)
    yield gauge("sessions_omitted", "Sessions left out of the per-session series.", omitted)
    yield Family(
        "connections_rejected",
        "counter",
        "Connections that ended before they became sessions.",
        [Point(count, {"reason": reason}) for reason, count in health.rejections.items()],
    )
    audit = health.audit
    yield counter("audit_lines_dropped", "Audit lines lost.", audit.dropped if audit else 0)
    yield counter(
        "audit_write_errors",
        "Failures to write or reopen the audit log.",
        audit.write_errors if audit else 0,
    )
    yield counter("log_lines_dropped", "Log lines lost.", logs.dropped_lines())
    approvals = health.approvals
    yield counter("approval_requests", "New requests for approval.", approvals.requested)
    yield counter("approvals_used", "Commits under an approval.", approvals.used)
    failures = approvals.webhook.failures if approvals.webhook else 0
    yield counter("webhook_failures", "Requests that could not be announced.", failures)
    yield from by_ledger(approvals.backlogs)
    yield counter("approvals_applied", "Requests whose applying ended well.", approvals.applied)
    yield counter("apply_failures", "Tries that left a request failed.", approvals.failed)
    yield from of_passfile(approvals)


def of_passfile(approvals: Approvals) -> Iterator[Family]:
    files = [] if approvals.passfile is None else [approvals.passfile]
    points = [Point(is_usable, {"file": path}) for path, is_usable in files]
    yield Family("passfile_usable", "gauge", "1 if --passfile was usable when last read.", points)
    logins = approvals.logins.items()
    points = [Point(works, {"user": user, "database": name}) for (user, name), works in logins]
    yield Family("apply_login_up", "gauge", "1 if the login for applying last worked.", points)


def by_ledger(backlogs: dict[str, Backlog | None]) -> list[Family]:
    def gauge(name: str, text: str, values: dict[str, float]) -> Family:
        points = [Point(value, {"database": database}) for database, value in values.items()]
        return Family(f"approvals_{name}", "gauge", text, points)

    read = {database: each for database, each in backlogs.items() if each is not None}
    waiting = {database: float(each.requests) for database, each in read.items()}
    oldest = {database: each.oldest_seconds for database, each in read.items()}
    return [
        gauge("readable", "1 if the ledger last answered.", {d: d in read for d in backlogs}),
        gauge("waiting", "Requests that wait for a decision.", waiting),
        gauge("oldest_waiting_seconds", "The age of the oldest of those, or 0.", oldest),
        Family(
            "unwatched_tables",
            "gauge",
            "Tables that the journal does not watch, and that nobody has chosen to leave out.",
            [Point(each.unwatched, {"database": database}) for database, each in read.items()],
        ),
    ]


def by_group(registry: SessionRegistry) -> Iterator[Family]:
    groups = list(registry.groups.values())
    active = registry.open_by_group()

    def family(
        name: str, kind: str, text: str, read: Callable[[LabelGroup], list[Point]]
    ) -> Family:
        points = (
            Point(value, {"profile": profile, "user": user, "database": database, **labels}, suffix)
            for group in groups
            for profile, user, database in [group.labels]
            for value, labels, suffix in read(group)
        )
        return Family(name, kind, text, points)

    def counter(name: str, label: str, text: str) -> Family:
        def read(group: LabelGroup) -> list[Point]:
            counts = getattr(group.totals, name).items()
            return [Point(count.value, {label: member.value}) for member, count in counts]

        return family(name, "counter", text, read)

    yield family(
        "sessions_active", "gauge", "Open sessions.", lambda g: [Point(active[g.labels], {})]
    )
    yield counter("statements", "kind", "Statements received.")
    yield counter("transactions", "outcome", "Transactions ended.")
    yield counter("errors", "next", "Errors from Postgres, by what the agent should do next.")
    yield counter("recoveries", "result", "Failed transactions that pgguard tried to recover.")
    yield family(
        "unwatched_writes",
        "counter",
        "Journaled transactions that wrote to a table which is neither watched nor ignored.",
        lambda group: [Point(group.totals.unwatched_writes.value, {})],
    )
    yield family(
        "refusals",
        "counter",
        "Refusals; in observe mode, what would have been refused.",
        lambda group: refusals(group.totals, group.modes),
    )
    yield family(
        "request_duration_seconds",
        "histogram",
        "Time from a request to its ReadyForQuery.",
        lambda group: histogram(group.totals.requests),
    )
    yield family(
        "transaction_duration_seconds",
        "histogram",
        "Time from a transaction's first statement to its end.",
        lambda group: histogram(group.totals.transaction_durations),
    )


def refusals(totals: Totals, modes_used: set[str]) -> list[Point]:
    return [
        Point(count.value, {"rule": rule.value, "mode": mode})
        for mode, counts in (("enforce", totals.refusals), ("observe", totals.observed_refusals))
        for rule, count in counts.items()
        if count.value or mode in modes_used
    ]


def histogram(durations: Durations) -> list[Point]:
    running = list(accumulate(count.value for count in durations.counts))
    return [
        *(Point(n, {"le": bound}, "_bucket") for bound, n in zip(BOUNDS, running, strict=True)),
        Point(running[-1], {}, "_count"),
        Point(durations.seconds, {}, "_sum"),
    ]


def by_session(statuses: list[SessionStatus]) -> Iterator[Family]:
    def family(
        name: str,
        kind: str,
        text: str,
        value: Callable[[SessionStatus], float] = lambda _: 1,
        labels: Callable[[SessionStatus], Labels] = lambda _: {},
    ) -> Family:
        points = (
            Point(value(status), {"session": status.vitals.login.session_id, **labels(status)})
            for status in statuses
        )
        return Family(f"session_{name}", kind, text, points)

    def counter(name: str, text: str) -> Family:
        return family(name, "counter", text, lambda status: getattr(status.vitals, name))

    yield family("info", "gauge", "Who a session is.", labels=identity)
    yield family("state", "gauge", "A session's state.", labels=lambda s: {"state": s.state.value})
    yield family(
        "transaction_age_seconds",
        "gauge",
        "Age of the session's open transaction, or 0.",
        lambda status: status.transaction_age,
    )
    yield counter("statements", "Statements that the session sent.")
    yield counter("refusals", "Refusals of the session, observed ones included.")
    yield counter("errors", "Errors that Postgres gave the session.")
    yield counter("recoveries", "Recoveries of the session's failed transactions.")
    yield counter("rows_changed", "Rows that the session's committed transactions changed.")


def identity(status: SessionStatus) -> Labels:
    login = status.vitals.login
    return {
        "profile": status.vitals.profile,
        "user": shown(login.user),
        "database": shown(login.database),
        "application_name": shown(login.application_name),
    }
