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


class LoginSlot:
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


class LoginQueue:
    def __init__(self) -> None:
        # Dictionaries, for their order of arrival.
        self._logins: dict[LoginSlot, None] = {}
        self._waiting: dict[LoginSlot, asyncio.Event] = {}
        self._admitted: set[LoginSlot] = set()
        self._sweeping = False
        self._closes_at = math.inf

    def close_in(self, seconds: float) -> None:
        """Give every login, begun or not, at most that much longer."""
        self._closes_at = asyncio.get_running_loop().time() + seconds
        for slot in self._logins:
            slot.end_by(self._closes_at)

    @asynccontextmanager
    async def login(self, seconds: float) -> AsyncIterator[LoginSlot]:
        """Raises TimeoutError when the login takes too long or is evicted."""
        if len(self._logins) >= MAX_LOGINS:
            oldest = next(iter(self._logins))
            del self._logins[oldest]
            oldest.evict()
        deadline = min(asyncio.get_running_loop().time() + seconds, self._closes_at)
        async with asyncio.timeout_at(deadline) as timeout:
            slot = LoginSlot(timeout)
            self._logins[slot] = None
            try:
                yield slot
            finally:
                self._logins.pop(slot, None)
                self._waiting.pop(slot, None)
                self._admitted.discard(slot)
                self._admit()

    async def await_turn(self, slot: LoginSlot) -> None:
        if len(self._admitted) < MAX_SERVER_LOGINS:  # and so nobody is waiting
            self._admitted.add(slot)
            return
        turn = self._waiting[slot] = asyncio.Event()
        if not self._sweeping:
            self._sweep()
        await turn.wait()

    def _admit(self) -> None:
        while self._waiting and len(self._admitted) < MAX_SERVER_LOGINS:
            slot, turn = self._waiting.popitem()
            turn.set()
            self._admitted.add(slot)

    def _sweep(self) -> None:
        self._sweeping = bool(self._waiting)
        if self._sweeping:
            loop = asyncio.get_running_loop()
            for slot in self._admitted:
                if slot.stalls_at < loop.time():
                    slot.evict()
            loop.call_later(_SWEEP_SECONDS, self._sweep)
