"""What a guard is, and what it may know of the transaction that it watches.

A hook is a generator. It yields lists of statements, and is resumed when those that are `awaited`
have been answered. It refuses by raising `Refused`. A guard never sends or waits by itself.
"""

from collections.abc import Generator
from typing import ClassVar, Final, TypeVar

from mypy_extensions import mypyc_attr

from pgguard.policy.decide.block import Block, runs_a_query
from pgguard.policy.decide.refusal import Refusal
from pgguard.policy.decide.rules import Coverage, Rules
from pgguard.policy.file.model import Profile
from pgguard.session.client.dialect import ClientDialect
from pgguard.session.client.settings import CustomSettings
from pgguard.session.client.sources import Source
from pgguard.session.clock import Clock
from pgguard.session.record.attempt import Attempt
from pgguard.session.server.connection import Server
from pgguard.session.server.own import Own
from pgguard.sql.facts import Statement
from pgguard.wire.errors import Error

Rounds = Generator[list[Own], None, None]
Kept = TypeVar("Kept")
Peer = TypeVar("Peer", bound="Guard")

# Yield this to go on once all that has been sent is answered, the client's statements included.
WAIT: Final[list[Own]] = []
# Yield this to go on once every guard that has not yielded it, and each that did before, is done.
LAST: Final[list[Own]] = []
# Yield this ahead of storing the receipt. It goes on after every LAST, and in a preview never.
SEALING: Final[list[Own]] = []


def send(*statements: Own) -> Rounds:
    """For a hook that mostly has nothing to send, and so is cheaper as a plain function."""
    yield list(statements)


class Refused(Exception):
    """`afterwards` runs once the transaction is rolled back, and may raise a better refusal."""

    def __init__(self, refusal: Refusal, afterwards: Rounds | None = None) -> None:
        super().__init__(refusal.rule.value)
        self.refusal = refusal
        self.afterwards = afterwards


class Memory:
    """What guards keep from one of a session's transactions to the next. A reload empties it."""

    def __init__(self, after_reload: bool) -> None:
        self.after_reload = after_reload
        self._kept: dict[type, object] = {}
        self.errand: list[Own] | None = None

    def leave_errand(self, statements: list[Own] | None) -> None:
        """They run once a request ends outside a transaction. The client sees none fail."""
        self.errand = statements

    def recall(self, kind: type[Kept]) -> Kept:
        kept = self._kept.get(kind)
        if not isinstance(kept, kind):
            kept = self._kept[kind] = kind()
        return kept


class Work:
    """One transaction as its guards see it."""

    def __init__(
        self,
        rules: Rules,
        block: Block,
        attempt: Attempt,
        dialect: ClientDialect,
        settings: CustomSettings,
        server: Server,
        clock: Clock,
        memory: Memory,
    ) -> None:
        self.rules = rules
        self.profile = rules.profile
        self.block = block
        self.attempt = attempt
        self.dialect = dialect
        self.settings = settings
        self.server = server  # to read, not to send on
        self.clock = clock
        self.memory = memory
        self.guards: list[Guard] = []
        self.has_run_a_query = False
        self.has_an_identity = False  # the guards have been shown one, of some write

    def note_query(self) -> None:
        self.has_run_a_query = True

    def note_identity(self) -> None:
        self.has_an_identity = True

    def summon_guards(self, kinds: tuple[type["Guard"], ...]) -> None:
        for kind in kinds:
            self.guards.append(kind(self))

    def add_guard(self, guard: "Guard") -> None:
        self.guards.append(guard)
        self.guards.sort(key=lambda each: each.order)

    def dismiss_guards(self) -> None:
        for guard in self.guards:
            guard.on_end()
        self.guards.clear()

    def follows_a_query(self) -> bool:
        """Whether one was sent ahead of the statement at hand."""
        attempt = self.attempt
        unlisted = attempt.statement_count > len(attempt.statements)
        return unlisted or any(runs_a_query(each) for each in attempt.statements)

    def find(self, kind: type[Peer]) -> Peer | None:
        for guard in self.guards:
            if type(guard) is kind:
                return guard
        return None

    def peer(self, kind: type[Peer]) -> Peer:
        """A guard that the caller lists in `needs`."""
        guard = self.find(kind)
        assert guard is not None
        return guard


@mypyc_attr(allow_interpreted_subclasses=True)
class Guard:
    """One is made for each transaction that it covers."""

    order: ClassVar[int] = 50  # in each round, the lower goes first and its refusal wins
    needs: ClassVar[tuple[type["Guard"], ...]] = ()  # whose findings it reads; each goes first
    compares_work: ClassVar[bool] = False  # it wants every write's identity, and COPY's data
    reads_work: ClassVar[bool] = False  # and also its text and parameters

    @staticmethod
    def coverage(profile: Profile) -> Coverage:
        return Coverage.ALL

    def __init__(self, work: Work) -> None:
        self.work = work

    def at_begin(self, first: Statement | None) -> Rounds | None:
        """Ahead of the first statement that takes a snapshot or makes a savepoint."""
        return None

    def before_first_query(self) -> Rounds | None:
        """The soonest that a guard may send a query: that takes the transaction's snapshot."""
        return None

    def before_write(self, statement: Statement, identity: bytes) -> Rounds | None:
        """Ahead of each statement whose text shows that it may write."""
        return None

    def on_source(self, source: Source, definition: bytes | None) -> None:
        """Follows `before_write`. For EXECUTE, `definition` is the text of what it runs."""

    def on_data(self, data: bytes) -> None:
        """COPY data, as it passes."""

    def before_savepoint(self, depth: int) -> Rounds | None:
        """The time to put aside what `after_rollback_to` of this depth must bring back."""
        return None

    def after_rollback_to(self, depth: int) -> Rounds | None:
        return None

    def before_close_all(self) -> Rounds | None:
        """The client's CLOSE ALL is about to close the guard's cursors too."""
        return None

    def before_commit(self) -> Rounds | None:
        """The client's last statements may still be running: their results come with the first
        answers."""
        return None

    def on_end(self) -> None:
        """The transaction is over, either way. The last chance to add to its record."""

    def on_error(self, own: Own, error: Error) -> Rounds | None:
        """Some guard's statement has failed, and the transaction is rolled back.

        Unless its guard raises `Refused`, the client gets the error.
        """
        return None
