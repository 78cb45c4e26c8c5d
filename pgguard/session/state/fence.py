"""What a client is shown between pgguard's rollback and its own end of the transaction."""

from pgguard.policy.decide.refusal import Rule
from pgguard.sql.facts import Statement
from pgguard.wire import tags


class Fence:
    def __init__(self) -> None:
        self.cause: Rule | None = None
        self.first_failure = ""  # as the client was told it, for the refusals that follow from it
        self.status = tags.IN_FAILED_TRANSACTION
        self.holds_reads = False  # later reads need what its read-only transaction holds

    def blame(self, cause: Rule | None) -> None:
        self.cause = cause

    def note_first_failure(self, text: str) -> None:
        self.first_failure = text

    def show_failed(self) -> None:
        self.status = tags.IN_FAILED_TRANSACTION

    def show_recovered(self) -> None:
        self.status = tags.IN_TRANSACTION

    def admit(self, read: Statement) -> None:
        self.show_recovered()
        self.holds_reads = self.holds_reads or not read.plain or read.command.startswith("DECLARE")

    def let_go(self) -> None:
        self.holds_reads = False
