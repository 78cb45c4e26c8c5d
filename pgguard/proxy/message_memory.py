"""Shares a bounded amount of memory among the large messages of all sessions."""

import asyncio
from collections.abc import Callable
from typing import Final

from pgguard.proxy import clock

# A share is room for the largest message that is read whole, with its header.
SHARE_BYTES: Final = 16 * 1024 * 1024 + 16 * 1024
USUAL_BYTES: Final = 2 * SHARE_BYTES
# When the holders keep their room this long, they may be waiting for a waiter's lock.
STUCK_SECONDS: Final = 2.0
STANDSTILL_SECONDS: Final = 120.0
LONGEST_WAIT_SECONDS: Final = 900.0
# While others wait, a message must arrive at this rate, after a moment's grace.
SLOWEST_BYTES_A_SECOND: Final = 256 * 1024
GRACE_SECONDS: Final = 5.0
_REVIEW_SECONDS: Final = 0.5


class Reservation:
    """One message's place in the queue, and then its room."""

    def __init__(
        self, size: int, began: float, answer: Callable[[bool], None], evict: Callable[[], None]
    ) -> None:
        self.size = size
        self.began = began  # its transaction, or failing that, its wait
        self.answer = answer  # whether it has been given room
        self.evict = evict
        self.since = 0.0  # when it was made, and then when it was granted
        self._missing = size

    def note_missing(self, missing: int) -> None:
        self._missing = missing

    def is_lagging(self, now: float) -> bool:
        due = self.since + GRACE_SECONDS + (self.size - self._missing) / SLOWEST_BYTES_A_SECOND
        return self._missing > 0 and now > due


class MessageMemory:
    """First come, first served, but for two spare shares that keep a stuck queue moving.

    The first goes to the waiter with the oldest transaction. The second is kept for one whose
    transaction is older than every holder's, as that of a session that blocks them nearly always
    is. So it is still free if that session sends its message last.
    """

    def __init__(self, now: Callable[[], float] = clock.now) -> None:
        self._now = now
        self._waiters: dict[Reservation, None] = {}
        self._holders: set[Reservation] = set()
        self._review: asyncio.TimerHandle | None = None
        self._released_at = 0.0

    def ask(self, reservation: Reservation) -> None:
        """The answer comes later, never from inside this call."""
        reservation.since = self._now()
        self._waiters[reservation] = None
        asyncio.get_running_loop().call_soon(self.review)

    def leave(self, reservation: Reservation) -> None:
        self._waiters.pop(reservation, None)
        if reservation in self._holders:
            self._holders.remove(reservation)
            self._released_at = self._now()
        asyncio.get_running_loop().call_soon(self.review)

    def review(self) -> None:
        now = self._now()
        while (reservation := self._next(now)) is not None:
            del self._waiters[reservation]
            self._holders.add(reservation)
            reservation.since = now
            reservation.answer(True)
        for reservation in [each for each in self._waiters if self._is_overdue(each, now)]:
            del self._waiters[reservation]
            reservation.answer(False)
        if self._review is not None:
            self._review.cancel()
            self._review = None
        if self._waiters:
            self._review = asyncio.get_running_loop().call_later(_REVIEW_SECONDS, self.review)
            for reservation in [each for each in self._holders if each.is_lagging(now)]:
                reservation.evict()

    def _next(self, now: float) -> Reservation | None:
        if not self._waiters:
            return None
        free = USUAL_BYTES - sum(each.size for each in self._holders)
        first = next(iter(self._waiters))
        if first.size <= free:
            return first
        stuck = sum(each.size for each in self._holders if now - each.since >= STUCK_SECONDS)
        if first.size <= USUAL_BYTES - stuck:
            return None
        oldest = min(self._waiters, key=lambda each: each.began)
        spares = 2 if all(oldest.began < each.began for each in self._holders) else 1
        return oldest if oldest.size <= free + spares * SHARE_BYTES else None

    def _is_overdue(self, reservation: Reservation, now: float) -> bool:
        still = now - max(reservation.since, self._released_at)
        return still > STANDSTILL_SECONDS or now - reservation.since > LONGEST_WAIT_SECONDS
