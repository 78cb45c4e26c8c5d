"""Asks the servers for their lock waits, over the logins that the proxy was given.

It asks only while someone reads the status, and a server that hangs does not hold the reader up.
"""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from time import monotonic
from typing import Final, NamedTuple

import psycopg
import structlog
from psycopg.conninfo import conninfo_to_dict

from pgguard.telemetry import lock_waits
from pgguard.telemetry.lock_waits import LockWaits

REUSE_SECONDS: Final = 1.0
WAIT_SECONDS: Final = 1.0
STALE_SECONDS: Final = 5.0

log = structlog.get_logger()


class Answer(NamedTuple):
    server: str
    waits: LockWaits | None
    error: str | None


class Server:
    def __init__(self, address: str) -> None:
        self.address = address
        self.task: asyncio.Task[None] | None = None
        self._answer = Answer(address, None, None)
        self._answered = -STALE_SECONDS

    def refresh(self, dsns: Sequence[str]) -> asyncio.Task[None]:
        is_due = monotonic() - self._answered >= REUSE_SECONDS
        if self.task is None or (is_due and self.task.done()):
            self.task = asyncio.create_task(self._ask(dsns))
        return self.task

    def answer(self) -> Answer:
        is_fresh = monotonic() - self._answered < STALE_SECONDS
        return self._answer if is_fresh else Answer(self.address, None, "no answer yet")

    async def _ask(self, dsns: Sequence[str]) -> None:
        waits = cause = None
        for dsn in dsns:
            try:
                async with asyncio.timeout(lock_waits.TIMEOUT_SECONDS):
                    waits, cause = await lock_waits.read(dsn), None
                break
            except (psycopg.Error, OSError, UnicodeError) as error:
                cause = str(error).partition("\n")[0] or "no answer"
        if cause and not self._answer.error:
            log.warning("lock_waits_unreadable", server=self.address, cause=cause)
        self._answer, self._answered = Answer(self.address, waits, cause), monotonic()


class LockMonitor:
    def __init__(self, monitor_dsns: Sequence[str] = ()) -> None:
        """`monitor_dsns` name their own servers. They see more than a probe, so they come first."""
        self._monitor_dsns: dict[str, list[str]] = {}
        for dsn in monitor_dsns:
            given = conninfo_to_dict(dsn)
            host, port = given.get("host") or "localhost", given.get("port") or 5432
            self._monitor_dsns.setdefault(lock_waits.address(str(host), port), []).append(dsn)
        self._dsns = self._monitor_dsns
        self._servers: dict[str, Server] = {}

    def use_probes(self, dsns: Mapping[tuple[str, int], str]) -> None:
        """The login of --probe-dsn, for each host that is up."""
        self._dsns = dict(self._monitor_dsns)
        for (host, port), dsn in dsns.items():
            address = lock_waits.address(host, port)
            self._dsns[address] = [*self._dsns.get(address, ()), dsn]

    async def answers(self) -> list[Answer]:
        """One for each server, however many addresses lead to it."""
        servers = [self._servers.setdefault(each, Server(each)) for each in self._dsns]
        if tasks := [server.refresh(self._dsns[server.address]) for server in servers]:
            await asyncio.wait(tasks, timeout=WAIT_SECONDS)
        found: dict[object, Answer] = {}
        for answer in (server.answer() for server in servers):
            waits = answer.waits
            identity = answer.server if waits is None else waits.postmaster_started
            first = found.setdefault(identity, answer)
            if waits is not None and first.waits is not None and first is not answer:
                addresses = first.waits.addresses + waits.addresses
                found[identity] = first._replace(waits=first.waits._replace(addresses=addresses))
        return list(found.values())

    async def close(self) -> None:
        for server in self._servers.values():
            if server.task is not None:
                server.task.cancel()
                with suppress(asyncio.CancelledError, TimeoutError):
                    await asyncio.wait_for(server.task, WAIT_SECONDS)
