"""The state of a client's transaction block: all that a plan depends on.

The phase is the client's view. The server's differs in two cases: while the client is IDLE,
pgguard may hold a transaction of its own (a wrapper), and while the client is FENCED, the server
has already rolled back. Every change of phase is a row of TRANSITIONS, from which the diagram in
the docs is drawn. Any other change is a fault, and closes the session.
"""

from dataclasses import dataclass
from enum import Enum, StrEnum
from typing import Final

from pgguard.sql.facts import Control, Kind, Setting, Statement

MAX_TEMPORARY_NAMES: Final = 1000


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


def runs_a_query(statement: Statement) -> bool:
    """SAVEPOINT counts, because what a guard sets up must not be inside one."""
    if statement.control is Control.NONE:
        return not statement.inert
    return statement.control is Control.SAVEPOINT


def _with_access(modes: str, access: str) -> str:
    others = [mode for mode in modes.split(", ") if mode and not mode.startswith("READ ")]
    return ", ".join([*others, access])


@dataclass
class Block:
    session_key: str = ""  # from the DSN
    phase: Phase = Phase.IDLE
    wrapper: Wrapper = Wrapper.NONE
    writing: Writing = Writing.NONE
    key: str = ""
    digest: str = ""
    reason: str = ""  # the agent's, for an approver
    applies: str = ""  # the request that this is a replay of
    modes: str = ""
    has_lone_write: bool = False
    has_exempt_write: bool = False  # outside BEGIN, to autocommit_tables
    # What the session has called its temporary relations. Some may be gone.
    temporary_names: frozenset[str] = frozenset()
    # A BEGIN inside a transaction shows a tool that wraps each call in one of its own.
    request_began_again: bool = False
    commit_would_be_phantom: bool = False
    made_local_setting: bool = False
    made_lasting_setting: bool = False
    # A rollback would drop something, such as SET LOCAL ROLE, that limits what reads see.
    scoped: bool = False
    fence_admits_reads: bool = False

    def has_written(self) -> bool:
        return self.writing is Writing.CERTAIN or self.writing is Writing.POSSIBLE

    def active_key(self) -> str:
        return self.key or (self.session_key if self.phase is Phase.OPEN else "")

    def began_read_only(self) -> bool:
        return "READ ONLY" in self.modes

    def is_autocommit(self) -> bool:
        return self.phase is Phase.IDLE and self.wrapper is Wrapper.NONE

    def is_writable(self) -> bool:
        """Whether the server is in a transaction block that guards must watch."""
        return self.phase is Phase.OPEN or self.wrapper is Wrapper.READ_WRITE

    def wrap(self, wrapper: Wrapper) -> None:
        self.wrapper = wrapper

    def attempt(self, statement: Statement, read_only: bool, is_lone_write: bool) -> None:
        """Note what a statement means to do, which counts even if it fails or is skipped."""
        self.commit_would_be_phantom = False
        if is_lone_write:
            self.has_lone_write = True
        if statement.key and self._can_take(statement.key):
            self.key = statement.key
            self.digest = statement.digest or self.digest
        if statement.reason or statement.applies:
            self.take_remarks(statement)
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

    def take_remarks(self, statement: Statement) -> None:
        self.reason = self.reason or statement.reason
        self.applies = self.applies or statement.applies

    def resume_portal(self) -> None:
        """Like a statement, it shows that the client carries on in the transaction."""
        self.commit_would_be_phantom = False

    def restore_key(self, key: str, digest: str) -> None:
        self.key = key
        self.digest = digest

    def count_lone_write(self) -> None:
        self.has_lone_write = True

    def count_exempt_write(self) -> None:
        self.has_exempt_write = True

    def name_temporary(self, name: str) -> None:
        is_full = len(self.temporary_names) >= MAX_TEMPORARY_NAMES
        self.temporary_names = frozenset((name,)) if is_full else self.temporary_names | {name}

    def reveal_write(self) -> None:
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
                self._move(Move.ROLLBACK_TO)
        elif ends_transaction(statement):
            self.end(statement.chain)

    def end_request(self) -> None:
        if self.request_began_again:
            self.request_began_again = False
            self.commit_would_be_phantom = self.phase is Phase.OPEN

    def assume_open(self) -> None:
        """Text that pgguard could not read, and only observed, has opened a transaction."""
        if self.phase is Phase.IDLE:
            self._move(Move.BEGIN)

    def fail(self) -> None:
        self._move(Move.FAIL)

    def fence(self, admit_reads: bool) -> None:
        if self.phase is not Phase.FENCED:
            self._move(Move.FENCE)
        self.wrapper = Wrapper.NONE
        self.fence_admits_reads = admit_reads and not self.scoped

    def end(self, chain: bool) -> None:
        modes = self.modes
        was_open = self.phase is not Phase.IDLE
        if was_open:
            self._move(Move.END)
        self._forget()
        # Outside a transaction, Postgres rejects AND CHAIN.
        if chain and was_open:
            self._move(Move.BEGIN)
            self.modes = modes

    def _move(self, move: Move) -> None:
        self.phase = TRANSITIONS[self.phase, move]

    def _can_take(self, key: str) -> bool:
        """A key that fails or is skipped has had no verdict, and ROLLBACK TO may yet follow."""
        if self.phase is Phase.FAILED:
            return False
        return key == self.key or not (self.key or self.has_written())

    def _begin(self, statement: Statement) -> None:
        if self.phase is Phase.OPEN or self.phase is Phase.FAILED:
            self.request_began_again = self.commit_would_be_phantom = True
            # Postgres warns of the second BEGIN, and still applies its modes.
            if "READ ONLY" in statement.modes and not self.has_written():
                self.modes = _with_access(self.modes, "READ ONLY")
            elif "READ WRITE" in statement.modes:
                self.modes = _with_access(self.modes, "READ WRITE")
            return
        if self.phase is Phase.FENCED or self.wrapper is Wrapper.READ_ONLY:
            self._forget()
            self.attempt(statement, False, False)
        self._move(Move.BEGIN)
        self.wrapper = Wrapper.NONE
        self.modes = statement.modes

    def _forget(self) -> None:
        self.wrapper = Wrapper.NONE
        self.writing = Writing.NONE
        self.key = self.digest = self.reason = self.applies = self.modes = ""
        self.has_lone_write = self.has_exempt_write = self.commit_would_be_phantom = False
        self.made_local_setting = self.made_lasting_setting = False
        self.scoped = self.fence_admits_reads = False
