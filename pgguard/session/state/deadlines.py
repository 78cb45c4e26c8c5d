"""The deadlines that are set by events. Each is 0 while it is not set."""

from typing import Final

from pgguard.policy.decide.refusal import Refusal

CONFIRM_SECONDS: Final = 5.0


class Deadlines:
    def __init__(self) -> None:
        self.confirm_by = 0.0  # the server must have answered a rollback or cancel
        self.grace_until = 0.0  # the client must have used its savepoint
        self.leave_by = 0.0  # the session must have closed
        self.give_up_at = 0.0  # a commit that is past its timeout must have ended
        self.overdue: Refusal | None = None  # a timer fired, and could not stop the transaction

    def stops_requests(self) -> bool:
        """Whether the next request must first be held against the time."""
        return self.grace_until > 0 or self.leave_by > 0

    def await_confirmation(self, now: float) -> None:
        self.confirm_by = now + CONFIRM_SECONDS

    def confirmed(self) -> None:
        self.confirm_by = 0.0

    def start_grace(self, until: float) -> None:
        self.grace_until = until

    def end_grace(self) -> None:
        self.grace_until = 0.0

    def leave_soon(self, now: float) -> None:
        self.leave_by = self.leave_by or now + CONFIRM_SECONDS

    def note_overdue(self, refusal: Refusal) -> None:
        self.overdue = refusal

    def give_up_soon(self, now: float) -> None:
        self.give_up_at = now + CONFIRM_SECONDS

    def end_transaction(self) -> None:
        self.grace_until = self.give_up_at = 0.0
        self.overdue = None
