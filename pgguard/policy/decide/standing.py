"""Where a client stands in its transaction: all the state that a verdict depends on.

The phase is the client's view. The server's differs in two cases: while the client is IDLE,
pgguard may hold a transaction of its own (a wrapper), and while the client is FENCED, the server
has already rolled back. Every change of phase is a row of TRANSITIONS, from which the diagram in
the docs is drawn. Any other change is a fault, and closes the session.
"""

from enum import Enum, StrEnum
from typing import Final

from pgguard.sql.facts import Control, Kind, Setting, Statement


class Phase(StrEnum):
    IDLE = "idle"
    OPEN = "open"
    FAILED = "failed"  # aborted on the server too, and the client owns the recovery
    FENCED = "fenced"  # rolled back by pgguard, and not yet ended by the client


class Move(StrEnum):
    BEGIN = "BEGIN"
    END = "COMMIT or ROLLBACK"
    ROLLBACK_TO = "ROLLBACK TO"
    FAIL = "an error left to the client"
    FENCE = "pgguard rolls back"


TRANSITIONS: Final = {
    (Phase.IDLE, Move.BEGIN): Phase.OPEN,
    (Phase.IDLE, Move.FENCE): Phase.FENCED,
    (Phase.OPEN, Move.END): Phase.IDLE,
    (Phase.OPEN, Move.FAIL): Phase.FAILED,
    (Phase.OPEN, Move.FENCE): Phase.FENCED,
    (Phase.FAILED, Move.END): Phase.IDLE,
    (Phase.FAILED, Move.ROLLBACK_TO): Phase.OPEN,
    (Phase.FAILED, Move.FENCE): Phase.FENCED,
    (Phase.FENCED, Move.END): Phase.IDLE,
    (Phase.FENCED, Move.BEGIN): Phase.OPEN,
}


class Wrapper(Enum):
    """A transaction that pgguard opened and the client does not see."""

    NONE = "none"
    READ_WRITE = "read_write"
    READ_ONLY = "read_only"


class Writing(Enum):
    """The most that the transaction has held or attempted."""

    NONE = "none"
    BLOCKED = "blocked"  # a function that might write, while the server was read-only
    POSSIBLE = "possible"
    CERTAIN = "certain"


def is_write(statement: Statement) -> bool:
    kind = statement.kind
    return kind is Kind.WRITE or kind is Kind.DDL or kind is Kind.ADMIN


def could_write(statement: Statement) -> bool:
    return statement.may_write or is_write(statement) or statement.kind is Kind.MAINTENANCE


def commits(statement: Statement) -> bool:
    return statement.control is Control.COMMIT or statement.control is Control.PREPARE_TRANSACTION


def ends_transaction(statement: Statement) -> bool:
    return commits(statement) or statement.control is Control.ROLLBACK


class Standing:
    def __init__(self, session_key: str = "") -> None:
        self.session_key = session_key  # from the DSN
        self.phase = Phase.IDLE
        self.wrapper = Wrapper.NONE
        self.writing = Writing.NONE
        self.key = ""
        self.digest = ""
        self.modes = ""
        self.has_lone_write = False
        self.after_redundant_begin = False
        self.made_local_setting = False
        self.made_lasting_setting = False
        # A rollback would drop something, such as SET LOCAL ROLE, that limits what reads see.
        self.scoped = False
        self.fence_admits_reads = False

    def copy(self) -> "Standing":
        other = Standing(self.session_key)
        other.phase = self.phase
        other.wrapper = self.wrapper
        other.writing = self.writing
        other.key = self.key
        other.digest = self.digest
        other.modes = self.modes
        other.has_lone_write = self.has_lone_write
        other.after_redundant_begin = self.after_redundant_begin
        other.made_local_setting = self.made_local_setting
        other.made_lasting_setting = self.made_lasting_setting
        other.scoped = self.scoped
        other.fence_admits_reads = self.fence_admits_reads
        return other

    def move(self, move: Move) -> None:
        self.phase = TRANSITIONS[self.phase, move]

    def has_written(self) -> bool:
        return self.writing is Writing.CERTAIN or self.writing is Writing.POSSIBLE

    def active_key(self) -> str:
        return self.key or (self.session_key if self.phase is Phase.OPEN else "")

    def attempt(self, statement: Statement, read_only: bool) -> None:
        """Note what a statement means to do, which counts even if it fails or is skipped."""
        self.after_redundant_begin = False
        if statement.key and self._can_take(statement.key):
            self.key = statement.key
            self.digest = statement.digest or self.digest
        if statement.setting is not Setting.NONE:
            self.scoped = True
            if statement.setting is Setting.LASTING:
                self.made_lasting_setting = True
            else:
                self.made_local_setting = True
        if statement.may_write and statement.kind is Kind.READ:
            blocked = read_only or self.wrapper is Wrapper.READ_ONLY
            if not self.has_written():
                self.writing = Writing.BLOCKED if blocked else Writing.POSSIBLE
        elif could_write(statement):
            self.writing = Writing.CERTAIN

    def complete(self, statement: Statement) -> None:
        """Note that a statement has succeeded."""
        control = statement.control
        if control is Control.NONE:
            if not statement.plain and not (statement.key and statement.inert):
                self.scoped = True
        elif control is Control.BEGIN:
            self._begin(statement)
        elif control is Control.ROLLBACK_TO:
            if self.phase is Phase.FAILED:
                self.move(Move.ROLLBACK_TO)
        elif ends_transaction(statement):
            modes = self.modes
            # Outside a transaction, Postgres rejects AND CHAIN.
            chains = statement.chain and self.phase is not Phase.IDLE
            self.end()
            if chains:
                self.move(Move.BEGIN)
                self.modes = modes

    def fence(self, admit_reads: bool) -> None:
        if self.phase is not Phase.FENCED:
            self.move(Move.FENCE)
        self.wrapper = Wrapper.NONE
        self.fence_admits_reads = admit_reads and not self.scoped

    def end(self) -> None:
        if self.phase is not Phase.IDLE:
            self.move(Move.END)
        self._forget()

    def _can_take(self, key: str) -> bool:
        """A key that fails or is skipped has had no verdict, and ROLLBACK TO may yet follow."""
        if self.phase is Phase.FAILED:
            return False
        return key == self.key or not (self.key or self.has_written())

    def _begin(self, statement: Statement) -> None:
        if self.phase is Phase.OPEN or self.phase is Phase.FAILED:
            self.after_redundant_begin = True
            return
        if self.phase is Phase.FENCED or self.wrapper is Wrapper.READ_ONLY:
            self._forget()
            self.attempt(statement, False)
        self.move(Move.BEGIN)
        self.wrapper = Wrapper.NONE
        self.modes = statement.modes

    def _forget(self) -> None:
        self.wrapper = Wrapper.NONE
        self.writing = Writing.NONE
        self.key = self.digest = self.modes = ""
        self.has_lone_write = self.after_redundant_begin = False
        self.made_local_setting = self.made_lasting_setting = False
        self.scoped = self.fence_admits_reads = False
