"""The time as the session's driver last gave it, and the session's share of the event loop."""

from typing import Final

WORK_PER_TURN: Final = 256


class Clock:
    def __init__(self, now: float) -> None:
        self.now = now
        self.wants_turn = False
        self._work_left = 0

    def set(self, now: float) -> None:
        self.now = now

    def start_turn(self, now: float) -> None:
        self.now = now
        self._work_left = WORK_PER_TURN
        self.wants_turn = False

    def charge(self, work: int) -> None:
        self._work_left -= work

    def turn_is_over(self) -> bool:
        """Count one piece of work. If true, yield, so that other sessions run."""
        self._work_left -= 1
        self.wants_turn = self._work_left <= 0
        return self.wants_turn
