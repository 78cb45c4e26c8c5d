"""What this replica tells of approvals. Only the ledger knows which requests still wait."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Final, NamedTuple

import psycopg
import structlog
from psycopg.conninfo import conninfo_to_dict

from pgguard.session.record.attempt import Attempt, Outcome
from pgguard.session.record.events import Login
from pgguard.telemetry.announcement import Ending
from pgguard.telemetry.webhook import Webhook
from pgguard.wire import libpq

POLL_SECONDS: Final = 15
_WAITING: Final = "SELECT requests, oldest_seconds FROM pgguard.approvals_waiting()"
_UNWATCHED: Final = "SELECT pgguard.journal_count_unwatched()"

log = structlog.get_logger()


class Ledger(NamedTuple):
    database: str
    dsn: str


class Backlog(NamedTuple):
    requests: int
    oldest_seconds: float
    unwatched: int = 0  # tables


def parse_ledger(dsn: str) -> Ledger:
    try:
        database = conninfo_to_dict(dsn).get("dbname")
    except psycopg.Error:  # whose message could quote the password
        database = None
    if not database:
        raise ValueError("write it as postgresql://USER@HOST/DATABASE")
    return Ledger(str(database), dsn)


class Approvals:
    def __init__(self, webhook: Webhook | None = None, ledgers: Sequence[Ledger] = ()) -> None:
        self.webhook = webhook
        self.requested = 0
        self.used = 0
        self.applied = 0
        self.failed = 0
        self.passfile: tuple[str, bool] | None = None  # its path, and whether it can be used
        self.logins: dict[tuple[str, str], bool] = {}  # whether each role and database works
        self.backlogs: dict[str, Backlog | None] = {}  # by database; None while it can't be read
        self._ledgers = ledgers
        self._watchers: list[asyncio.Task[None]] = []

    def start(self) -> None:
        self._watchers = [asyncio.create_task(self._watch(each)) for each in self._ledgers]

    async def close(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        await asyncio.gather(*self._watchers, return_exceptions=True)
        if self.webhook is not None:
            await self.webhook.close()

    def note_request(self, login: Login, request: str, headline: str) -> None:
        self.requested += 1
        log.info("approval_requested", session=login.session_id, request=request)
        if self.webhook is not None:
            self.webhook.announce(login, request, headline)

    def note_use(self, login: Login, request: str) -> None:
        self.used += 1
        log.info("approval_used", session=login.session_id, request=request)

    def note_logins(
        self, passfile: tuple[str, bool] | None, logins: dict[tuple[str, str], bool]
    ) -> None:
        self.passfile, self.logins = passfile, logins

    def note_ending(self, ending: Ending) -> None:
        if ending.receipt:
            self.applied += 1
            log.info("approval_applied", request=ending.request, receipt=ending.receipt)
        else:
            self.failed += 1
            log.error("apply_failed", request=ending.request, cause=ending.cause)
        if self.webhook is not None:
            self.webhook.announce_ending(ending)

    def note_replay(self, login: Login, request: str, attempt: Attempt) -> None:
        """One by hand. The proxy's own applier reports for itself, once it has given up."""
        who = (login.user, login.database, request, None)
        if attempt.outcome is Outcome.COMMITTED and attempt.approval == request:
            self.note_ending(Ending(*who, attempt.id, ""))
        elif attempt.outcome is Outcome.ROLLED_BACK and (attempt.rule or attempt.sqlstate):
            cause = attempt.rule.value if attempt.rule else attempt.sqlstate
            self.note_ending(Ending(*who, None, cause))

    async def _watch(self, ledger: Ledger) -> None:
        while True:
            try:
                async with asyncio.timeout(POLL_SECONDS):
                    self.backlogs[ledger.database] = await _read(ledger.dsn)
            except (psycopg.Error, OSError) as error:
                if self.backlogs.get(ledger.database, True) is not None:
                    cause = str(error).strip() or "no answer"
                    log.error("approvals_unreadable", database=ledger.database, cause=cause)
                self.backlogs[ledger.database] = None
            await asyncio.sleep(POLL_SECONDS)


async def _read(dsn: str) -> Backlog:
    connecting = libpq.connect_async(dsn, autocommit=True, application_name="pgguard")
    async with await connecting as connection:
        [(requests, oldest)] = await (await connection.execute(_WAITING)).fetchall()
        unwatched = 0
        with suppress(psycopg.errors.UndefinedFunction):  # the ledger awaits its upgrade
            [(unwatched,)] = await (await connection.execute(_UNWATCHED)).fetchall()
    return Backlog(requests, float(oldest or 0), unwatched)
