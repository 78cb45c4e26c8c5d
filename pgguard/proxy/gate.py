"""Keeps connections that never finish logging in from crowding out those that do.

Each login that has reached the server costs it a process, so only a few may at once. The newest
waiting login goes first, and one whose client has stalled gives up its place.
"""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

MAX_LOGINS = 2048
MAX_SERVER_LOGINS = 32
STALL_SECONDS = 3.0
_SWEEP_SECONDS = 0.25


class Ticket:
    def __init__(self, timeout: asyncio.Timeout) -> None:
        self._timeout = timeout
        self._loop = asyncio.get_running_loop()
        self._patience = STALL_SECONDS
        self.stalls_at = math.inf

    def await_client(self) -> None:
        """Only the time from here to `heard_client` counts: a slow server is not its fault."""
        self.stalls_at = self._loop.time() + self._patience

    def heard_client(self) -> None:
        self._patience = self.stalls_at - self._loop.time()
        self.stalls_at = math.inf

    def end_by(self, deadline: float) -> None:
        if not self._timeout.expired():
            self._timeout.reschedule(min(deadline, self._timeout.when() or 0))

    def evict(self) -> None:
        self.end_by(0)


class Gate:
    def __init__(self) -> None:
        # Dictionaries, for their order of arrival.
        self._logins: dict[Ticket, None] = {}
        self._waiting: dict[Ticket, asyncio.Event] = {}
        self._admitted: set[Ticket] = set()
        self._sweeping = False
        self._closes_at = math.inf

    def close_in(self, seconds: float) -> None:
        """Give every login, begun or not, at most that much longer."""
        self._closes_at = asyncio.get_running_loop().time() + seconds
        for ticket in self._logins:
            ticket.end_by(self._closes_at)

    @asynccontextmanager
    async def login(self, seconds: float) -> AsyncIterator[Ticket]:
        """Raises TimeoutError when the login takes too long or is evicted."""
        if len(self._logins) >= MAX_LOGINS:
            oldest = next(iter(self._logins))
            del self._logins[oldest]
            oldest.evict()
        deadline = min(asyncio.get_running_loop().time() + seconds, self._closes_at)
        async with asyncio.timeout_at(deadline) as timeout:
            ticket = Ticket(timeout)
            self._logins[ticket] = None
            try:
                yield ticket
            finally:
                self._logins.pop(ticket, None)
                self._waiting.pop(ticket, None)
                self._admitted.discard(ticket)
                self._admit()

    async def await_turn(self, ticket: Ticket) -> None:
        if len(self._admitted) < MAX_SERVER_LOGINS:  # and so nobody is waiting
            self._admitted.add(ticket)
            return
        turn = self._waiting[ticket] = asyncio.Event()
        if not self._sweeping:
            self._sweep()
        await turn.wait()

    def _admit(self) -> None:
        while self._waiting and len(self._admitted) < MAX_SERVER_LOGINS:
            ticket, turn = self._waiting.popitem()
            turn.set()
            self._admitted.add(ticket)

    def _sweep(self) -> None:
        self._sweeping = bool(self._waiting)
        if self._sweeping:
            loop = asyncio.get_running_loop()
            for ticket in self._admitted:
                if ticket.stalls_at < loop.time():
                    ticket.evict()
            loop.call_later(_SWEEP_SECONDS, self._sweep)
