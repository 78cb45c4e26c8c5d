"""Who waits for whom on one server, as pg_blocking_pids tells it. Any login may ask."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import Final, NamedTuple

from psycopg.rows import class_row

from pgguard.wire import libpq

MIN_WAIT_SECONDS: Final = 1.0  # a shorter wait is ordinary
MAX_WAITERS: Final = 200  # each call of pg_blocking_pids holds up the lock manager for a moment
TIMEOUT_SECONDS: Final = 5

# It never reads `query`, whose constants must not reach the page. Pid 0 is a prepared transaction.
_QUERY: Final = f"""
SET LOCAL statement_timeout = '{TIMEOUT_SECONDS}s';
SET LOCAL search_path = pg_catalog, pg_temp;
WITH waiting AS MATERIALIZED (
    SELECT pid, coalesce(extract(epoch FROM now() - min(waitstart)), 0)::float8 AS seconds
    FROM pg_locks WHERE NOT granted GROUP BY pid
), longest AS (
    SELECT pid FROM waiting WHERE (SELECT max(seconds) FROM waiting) >= {MIN_WAIT_SECONDS}
    ORDER BY seconds DESC LIMIT {MAX_WAITERS}
), asked AS MATERIALIZED (
    SELECT pid, pg_blocking_pids(pid) AS blockers FROM longest
), involved AS (
    SELECT pid FROM asked UNION SELECT unnest(blockers) FROM asked
)
SELECT pid, usename AS user, datname AS database, application_name, state,
       extract(epoch FROM now() - xact_start)::float8 AS transaction_age_seconds,
       seconds AS waiting_seconds, blockers AS blocked_by
FROM involved LEFT JOIN waiting USING (pid) LEFT JOIN asked USING (pid)
LEFT JOIN pg_stat_activity USING (pid)
"""
_STARTED: Final = "SELECT extract(epoch FROM pg_catalog.pg_postmaster_start_time())::text"


class Backend(NamedTuple):
    pid: int
    user: str | None  # None for one of Postgres's own processes
    database: str | None
    application_name: str | None
    # Postgres shows these two only to the same role, or to a member of pg_read_all_stats.
    state: str | None
    transaction_age_seconds: float | None
    waiting_seconds: float | None  # None unless it waits for a lock
    blocked_by: list[int] | None  # None also for a waiter past MAX_WAITERS
    blocks: int = 0  # for one that does not wait itself: all who wait behind it, at any remove

    @property
    def concern(self) -> str:
        return "blocking" if self.waiting_seconds is None else "blocked"


class LockWaits(NamedTuple):
    addresses: tuple[str, ...]  # each HOST:PORT under which the server is known
    postmaster_started: str  # which tells one server from another
    backends: dict[int, Backend]
    is_cut: bool


async def read(dsn: str) -> LockWaits:
    """Raises psycopg.Error."""
    connecting = libpq.connect_async(dsn, autocommit=True, application_name="pgguard status")
    async with await connecting as connection:
        cursor = await connection.cursor(row_factory=class_row(Backend)).execute(_QUERY)
        cursor.nextset()
        cursor.nextset()
        rows = await cursor.fetchall()
        [(started,)] = await (await connection.execute(_STARTED)).fetchall()
        info = connection.info
        addresses = [address(host, info.port) for host in (info.host, info.hostaddr) if host]
    is_cut = sum(row.blocked_by is not None for row in rows) >= MAX_WAITERS
    return LockWaits(tuple(addresses), started, lasting_waits(rows), is_cut)


def address(host: str, port: int | str) -> str:
    return f"{host}:{port}"


def lasting_waits(rows: list[Backend]) -> dict[int, Backend]:
    """Those who have waited for MIN_WAIT_SECONDS, and everyone ahead of them."""
    # A parallel query repeats its leader's pid, and can name itself.
    blockers = {row.pid: set(row.blocked_by or ()) - {row.pid} for row in rows}
    lasting = (row.pid for row in rows if (row.waiting_seconds or 0) >= MIN_WAIT_SECONDS)
    kept = _reachable([pid for pid in lasting if blockers[pid]], blockers)
    waiters: defaultdict[int, set[int]] = defaultdict(set)
    for pid in kept:
        for blocker in blockers[pid]:
            waiters[blocker].add(pid)
    # Hundreds of readers may stand ahead of one ALTER TABLE, with the same queue behind them.
    behind = cache(lambda nearest: len(_reachable(nearest, waiters)))
    return {
        row.pid: row._replace(blocks=behind(frozenset(waiters[row.pid])), blocked_by=[])
        if row.waiting_seconds is None
        else row._replace(blocked_by=row.blocked_by and sorted(blockers[row.pid]))
        for row in rows
        if row.pid in kept
    }


def _reachable(starts: Iterable[int], edges: dict[int, set[int]]) -> set[int]:
    found = set(starts)
    pending = list(found)
    while pending:
        new = edges[pending.pop()] - found
        found |= new
        pending += new
    return found
