"""The sessions of the status page: what each has done, and its place in Postgres's lock waits."""

from collections.abc import Iterator
from typing import Final

from pgguard.session.record.attempt import Write, timestamp
from pgguard.session.record.events import Activity, Login
from pgguard.sql.facts import Kind, Statement
from pgguard.telemetry.lock_monitor import Answer
from pgguard.telemetry.lock_waits import MIN_WAIT_SECONDS, Backend, LockWaits, address
from pgguard.telemetry.names import agent, shown
from pgguard.telemetry.sessions import SessionRegistry, SessionStatus, TrackedSession

MAX_PID: Final = 4_194_304  # Linux's. A pooler makes up a random one.
MAX_SESSIONS_WITH_WRITES: Final = 100
_CONCERNS: Final = {"blocking": 0, "blocked": 1, "holding": 2, "waiting": 3, None: 4}


class LockView:
    """The servers' answers, with each backend that is a session of this replica matched to it."""

    def __init__(self, answers: list[Answer], registry: SessionRegistry) -> None:
        self._answers = answers
        self._by_address = {
            name: answer.waits
            for answer in answers
            if answer.waits is not None
            for name in answer.waits.addresses
        }
        self.backends: dict[str, Backend] = {}  # by session
        self._sessions: dict[tuple[int, int], str] = {}
        if any(waits.backends for waits in self._by_address.values()):
            for tracked in registry.open.values():
                self._match(tracked)

    def _match(self, tracked: TrackedSession) -> None:
        login, waits = tracked.vitals.login, self._waits_of(tracked)
        backend = waits and waits.backends.get(login.backend_pid)
        # The pid alone may be a pooler's invention, or from another server behind the same name.
        if backend and (backend.user, backend.database) == (login.user, login.database):
            self.backends[login.session_id] = backend
            self._sessions[id(waits), backend.pid] = login.session_id

    def _waits_of(self, tracked: TrackedSession) -> LockWaits | None:
        waits = self._by_address.get(address(*tracked.server))
        return waits if real_pid(tracked.vitals.login) else None

    def blockers_of(self, tracked: TrackedSession) -> list[int] | None:
        """None where it is not known."""
        if backend := self.backends.get(tracked.vitals.login.session_id):
            return backend.blocked_by
        waits = self._waits_of(tracked)
        return None if waits is None or waits.is_cut else []

    def first_session_ahead(self, tracked: TrackedSession) -> str | None:
        server = id(self._waits_of(tracked))
        ahead = (self._sessions.get((server, pid)) for pid in self.blockers_of(tracked) or ())
        return next(filter(None, ahead), None)

    def entries(self) -> Iterator[dict[str, object]]:
        for server, waits, error in self._answers:
            backends = [
                {
                    **backend._asdict(),
                    "concern": backend.concern,
                    "session": self._sessions.get((id(waits), backend.pid)),
                }
                for backend in (waits.backends.values() if waits else ())
            ]
            yield {
                "server": waits.addresses[0] if waits else server,
                "error": error,
                "cut": bool(waits and waits.is_cut),
                "backends": backends,
            }


class SessionRow:
    def __init__(self, status: SessionStatus, locks: LockView, now: float) -> None:
        self._seen = status
        self._locks = locks
        self._snapshot = snapshot = status.tracked.snapshot()
        self._seconds = max(now - snapshot.since, 0.0)
        self._backend = locks.backends.get(status.vitals.login.session_id)
        attempt = snapshot.attempt
        is_live = status.state is not Activity.FENCED
        self.writes = list(attempt.writes) if is_live else []
        self._write_count = attempt.write_count if is_live else 0
        finished = attempt.statements[: max(attempt.statement_count - snapshot.running, 0)]
        self._holds, self._last_write = _holding(self.writes, finished if is_live else [])

    def concern(self) -> str | None:
        if self._backend is not None:
            return self._backend.concern
        if self._seconds < MIN_WAIT_SECONDS:
            return None
        return "waiting" if self._snapshot.running else "holding" if self._holds else None

    def rank(self) -> tuple[int, int]:
        return _CONCERNS[self.concern()], -self._backend.blocks if self._backend else 0

    def entry(self, with_writes: bool) -> dict[str, object]:
        status, snapshot = self._seen, self._snapshot
        vitals, tracked = status.vitals, status.tracked
        # Postgres may hold back a script's replies, so any statement of it may be the one to wait.
        due = [each for each in snapshot.due if each.kind is not Kind.TRANSACTION]
        statement = min(due, key=lambda each: not each.targets, default=snapshot.statement)
        writes = self.writes if with_writes else []
        return {
            "session": vitals.login.session_id,
            "agent": agent(vitals.login),
            "profile": vitals.profile,
            "mode": vitals.mode,
            "connected_at": timestamp(vitals.connected),
            "state": status.state.value,
            "stuck": status.stuck(),
            "transaction_age_seconds": round(status.transaction_age, 3),
            "statements": vitals.statements,
            "refusals": vitals.refusals,
            "errors": vitals.errors,
            "recoveries": vitals.recoveries,
            "rows_changed": vitals.rows_changed,
            "rules": tracked.refused_by,
            "server": address(*tracked.server),
            "backend_pid": real_pid(vitals.login),
            "application_name": shown(snapshot.application_name.decode(errors="replace")),
            "running": snapshot.running,
            "state_seconds": round(self._seconds, 3),
            "last_statement": statement and statement.redacted,
            "last_write": self._last_write and self._last_write.redacted,
            "writes": _by_text(writes),
            "writes_omitted": self._write_count - len(writes),
            "holds": self._holds,
            "concern": self.concern(),
            "blocked_by": self._locks.blockers_of(tracked),
            "likely_blocks": self._backend.blocks if self._backend else 0,
            "likely_blocked_by": self._locks.first_session_ahead(tracked),
        }


def entries(rows: list[SessionRow]) -> Iterator[dict[str, object]]:
    writers = 0
    for row in rows:
        writers += bool(row.writes)
        yield row.entry(writers <= MAX_SESSIONS_WITH_WRITES)


def real_pid(login: Login) -> int | None:
    return login.backend_pid if 0 < login.backend_pid <= MAX_PID else None


def _holding(writes: list[Write], finished: list[Statement]) -> tuple[str | None, Statement | None]:
    """What the open transaction is known to have done, and the latest statement that shows it."""
    if any(write.statement.kind is not Kind.READ for write in writes):
        return "writes", writes[-1].statement
    for statement in reversed(finished):
        if statement.locks_rows or statement.command.startswith("LOCK"):
            return "locks", statement
    return ("possible_writes", writes[-1].statement) if writes else (None, None)


def _by_text(writes: list[Write]) -> list[dict[str, object]]:
    rows: dict[str, list[int]] = {}
    for write in writes:
        rows.setdefault(write.statement.redacted, []).append(write.rows)
    return [
        {"sql": sql, "count": len(counts), "rows": sum(counts) if min(counts) >= 0 else None}
        for sql, counts in rows.items()
    ]
