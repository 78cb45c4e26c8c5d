"""Why the current request failed, and what the rest of it meant to do."""

from pgguard.policy.decide.block import commits, ends_transaction
from pgguard.policy.decide.refusal import SQLSTATES, Refusal
from pgguard.session.state.internal import Exchange, InternalQuery
from pgguard.sql.facts import Control, Statement
from pgguard.wire.errors import Error


class Failure:
    def __init__(self, statement: Statement | None, in_block: bool) -> None:
        self.statement = statement
        self.sqlstate = ""
        self.refusal: Refusal | None = None
        self.error: Error | None = None  # held back until the transaction is rolled back
        self.own: InternalQuery | None = None  # the statement of pgguard's that the error came from
        self.afterwards: Exchange | None = None  # what the refusing guard does after the rollback
        # pgguard caused it, so the whole transaction is lost and no savepoint can revive it.
        self.dooms = False
        self.fatal = False
        self.reported = False
        self.at_commit = False
        self.leaves_open = in_block  # had it succeeded, the client's transaction would be open
        self.in_block = in_block
        self.holds_commit = False

    def refuse(self, refusal: Refusal, afterwards: Exchange | None = None) -> None:
        self.refusal = refusal
        self.afterwards = afterwards
        self.dooms = True

    def make_fatal(self) -> None:
        self.fatal = True

    def hold_error(self, error: Error, own: InternalQuery | None) -> None:
        self.sqlstate = error.sqlstate
        self.error = error
        self.own = own
        self.dooms = True

    def report(self, sqlstate: str = "") -> None:
        self.reported = True
        refusal = self.refusal
        self.sqlstate = SQLSTATES[refusal.rule] if refusal else sqlstate or self.sqlstate

    def note_skipped(self, statement: Statement, executed: bool) -> None:
        """Transaction control counts only when `executed`, not when merely parsed or bound."""
        if self.statement is None:
            self.statement = statement
        if not executed:
            return
        if statement.control is Control.BEGIN:
            self.leaves_open = self.in_block = True
        elif ends_transaction(statement):
            self.leaves_open = statement.chain
            self.holds_commit = commits(statement)
            self.at_commit = self.at_commit or (self.holds_commit and self.statement is statement)
