"""The one object through which the proxy and its sessions report. Call it on the event loop."""

import asyncio
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Final

import structlog
from aiohttp.web import TCPSite

from pgguard.policy.decide.breaches import table_of
from pgguard.policy.decide.frameworks import admitting
from pgguard.policy.decide.refusal import Refusal
from pgguard.policy.file.model import Policy
from pgguard.session.record.attempt import Attempt
from pgguard.session.record.events import (
    CONNECTION_LOSSES,
    ActivitySnapshot,
    Login,
    Observer,
    Recovery,
    Totals,
    Vitals,
)
from pgguard.sql.facts import Statement
from pgguard.telemetry import event_totals, lock_waits, tracing, web
from pgguard.telemetry.approvals import Approvals
from pgguard.telemetry.audit import AuditLog
from pgguard.telemetry.event_totals import Client, EventDetails
from pgguard.telemetry.health import Health, UpstreamHealth
from pgguard.telemetry.lock_monitor import LockMonitor
from pgguard.telemetry.lost_connections import ENDED_BY_SERVER
from pgguard.telemetry.metrics import exposition
from pgguard.telemetry.names import agent
from pgguard.telemetry.reload_causes import without_secrets
from pgguard.telemetry.sessions import SessionRegistry, TrackedSession
from pgguard.telemetry.status import Event, Status

if TYPE_CHECKING:
    from pgguard.telemetry.spans import Spans

_AFTER_FATAL: Final = "server closed the connection"  # a session's reason for closing

log = structlog.get_logger()


class Telemetry(Observer):
    def __init__(
        self,
        audit_log: str | None,
        clock: Callable[[], float],
        audit_key: bytes | None = None,
        audit_required: bool = False,
        console_url: str | None = None,
        approvals: Approvals | None = None,
        locks: LockMonitor | None = None,
    ) -> None:
        super().__init__()
        self._clock = clock
        self._audit = None if audit_log is None else AuditLog(audit_log, audit_key)
        self._spans = _start_tracing()
        self.wants_attempts = self._audit is not None or self._spans is not None
        self.wants_texts = self._spans is not None
        self.requires_audit = audit_required
        self._health = Health(clock(), self._audit, approvals=approvals or Approvals())
        self._registry = SessionRegistry()
        self._status = Status(self._health, self._registry, console_url)
        self.locks = locks or LockMonitor()
        self._server = web.runner(self._health, self._metrics, self._document)

    async def _metrics(self) -> Iterator[bytes]:
        return exposition(self._health, self._registry, self._clock())

    async def _document(self) -> Iterator[bytes]:
        answers = await self.locks.answers()
        return self._status.document(answers, self._clock())

    async def start(self, host: str, port: int, reuse_port: bool) -> int:
        await self._server.setup()
        await TCPSite(self._server, host, port, reuse_port=reuse_port).start()
        self._health.approvals.start()
        return int(self._server.addresses[0][1])

    async def close(self) -> None:
        await self._server.cleanup()
        await self._health.approvals.close()
        await self.locks.close()
        if self._audit is not None:
            await asyncio.to_thread(self._audit.close)
        if self._spans is not None:
            await asyncio.to_thread(self._spans.close)

    def reopen(self) -> None:
        if self._audit is not None:
            self._audit.reopen()

    @property
    def draining(self) -> bool:
        return self._health.draining

    @draining.setter
    def draining(self, draining: bool) -> None:
        self._health.draining = draining

    def policy_loaded(self, policy: Policy) -> None:
        self._health.policy = policy
        self._health.policy_loaded = self._clock()
        self._health.reload_failure = ""
        log.info("policy_loaded", hash=policy.hash)

    def reload_failed(self, message: str, policy_file: str) -> None:
        self._health.reload_failure = without_secrets(message, policy_file)
        self._health.reload_failures += 1
        log.error("reload_failed", message=message)

    def upstreams_checked(self, upstreams: list[UpstreamHealth], login_fails_at: list[str]) -> None:
        lost = {each.name for each in self._health.upstreams if not each.reachable}
        for upstream in upstreams:
            if not upstream.reachable and upstream.name not in lost:
                log.error("upstream_unreachable", upstream=upstream.name)
            elif upstream.reachable and upstream.name in lost:
                log.info("upstream_reachable", upstream=upstream.name)
        known = {host for upstream in self._health.upstreams for host in upstream.hosts}
        for host in {host for upstream in upstreams for host in upstream.hosts} - known:
            log.info("host_state", host=host.name, state=host.state, cause=host.cause or None)
        self._health.upstreams = upstreams
        self._health.probe_login_fails_at = login_fails_at

    def connection_rejected(
        self, reason: str, address: str, login: Login | None, cause: str = ""
    ) -> None:
        self._health.rejections[reason] += 1
        details = {"cause": cause} if cause else {}
        log.info("connection_rejected", reason=reason, address=address, **details)
        # Names that Postgres has never admitted are anyone's text, and may be a mistyped password.
        who = Client("", "", "", address)
        if login is not None and self._registry.has_seen(login.user, login.database):
            who = Client(login.user, login.database, "", address)
        self._status.event_totals.add(who, EventDetails("rejected_login", reason), self._clock())

    def session_opened(
        self, vitals: Vitals, snapshot: Callable[[], ActivitySnapshot], server: tuple[str, int]
    ) -> None:
        self._registry.opened(TrackedSession(vitals, snapshot, server))
        login = vitals.login
        log.info("session_opened", session=login.session_id, profile=vitals.profile, **agent(login))

    def session_closed(self, vitals: Vitals, reason: str) -> None:
        now = self._clock()
        tracked = self._registry.open.get(vitals.login.session_id)
        if tracked is not None and (tracked.lost_by or reason == _AFTER_FATAL):
            cause = tracked.lost_by.value if tracked.lost_by else ENDED_BY_SERVER
            server = lock_waits.address(*tracked.server)
            self._status.lost.add(server, cause, vitals.login, now)
            log.warning(
                "connection_lost", session=vitals.login.session_id, server=server, cause=cause
            )
        self._registry.closed(vitals, now)
        log.info(
            "session_closed",
            session=vitals.login.session_id,
            reason=reason,
            seconds=round(now - vitals.connected, 3),
            statements=vitals.statements,
            refusals=vitals.refusals,
            errors=vitals.errors,
        )

    def totals_for(self, vitals: Vitals) -> Totals:
        return self._registry.join(vitals)

    def audit_is_behind(self) -> bool:
        return self._audit is not None and self._audit.is_behind()

    def text_received(self, vitals: Vitals, text: bytes) -> None:
        self._tracked(vitals).note_text(text)

    def attempt_ended(self, vitals: Vitals, attempt: Attempt) -> None:
        trace = {}
        if self._spans is not None:
            tracked = self._tracked(vitals)
            trace = self._spans.record(vitals, attempt, tracked.server, tracked.take_traceparent())
        if self._audit is not None:
            self._audit.record(vitals, attempt, trace)

    def refused(
        self, vitals: Vitals, refusal: Refusal, statement: Statement | None, attempt: Attempt
    ) -> None:
        rule = refusal.rule
        if rule in CONNECTION_LOSSES:
            self._tracked(vitals).lost_by = rule
            return
        kind = "observed_refusal" if vitals.mode == "observe" else "refusal"
        what, rows = event_totals.refusal(kind, rule, statement, attempt)
        self._remember(vitals, what, rows)
        self._tracked(vitals).note_refusal(rule.value)
        known = admitting(rule, refusal.key, statement, vitals.login.application_name)
        advice = {} if known is None else {"framework": known.name, "admitted_by": known.key}
        log.warning(
            kind,
            session=vitals.login.session_id,
            rule=rule.value,
            table=table_of(refusal, statement) or None,
            sql=what.sql,
            **advice,
        )

    def approval_requested(self, vitals: Vitals, request: str, headline: str) -> None:
        self._health.approvals.note_request(vitals.login, request, headline)

    def approval_used(self, vitals: Vitals, request: str) -> None:
        self._health.approvals.note_use(vitals.login, request)

    def wrote_unwatched(self, vitals: Vitals, table: str) -> None:
        log.warning("unwatched_write", session=vitals.login.session_id, table=table)

    def replay_ended(self, vitals: Vitals, request: str, attempt: Attempt) -> None:
        if not vitals.login.is_own:
            self._health.approvals.note_replay(vitals.login, request, attempt)

    def recovered(self, vitals: Vitals, result: Recovery) -> None:
        self._remember(vitals, EventDetails("recovery", result.value), None)
        report = log.error if result is Recovery.FAILED else log.info
        report("recovery", session=vitals.login.session_id, result=result.value)

    def _tracked(self, vitals: Vitals) -> TrackedSession:
        return self._registry.open[vitals.login.session_id]

    def _remember(self, vitals: Vitals, what: EventDetails, rows: int | None) -> None:
        now, login, status = self._clock(), vitals.login, self._status
        status.events.append(Event(now, login, vitals.profile, what.type, what.name, what.sql))
        status.event_totals.add(Client(**agent(login)), what, now, login.session_id, rows)


def _start_tracing() -> "Spans | None":
    """A platform may set the variables for all its programs, so a fault here stops no start."""
    exporters = tracing.wanted_exporters()
    if not exporters:
        return None
    try:
        from pgguard.telemetry.spans import Spans

        spans = Spans(exporters)
    except ImportError:
        log.error("tracing_unavailable", cause="install pgguard with its otel extra")
    except (LookupError, ValueError, OSError) as error:
        log.error("tracing_unavailable", cause=str(error))
    else:
        log.info("tracing_started", exporters=exporters)
        return spans
    return None
