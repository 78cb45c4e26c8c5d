"""The transaction under way: its block, its record, its savepoints and its guards."""

from pgguard.policy.decide.block import Block
from pgguard.session.commit.phases import Commit
from pgguard.session.commit.preview import Preview
from pgguard.session.guards.guard_set import GuardSet
from pgguard.session.guards.memory import Memory
from pgguard.session.record.attempt import Attempt
from pgguard.session.state.internal import InternalQuery


class Savepoint:
    """One of the client's savepoints, with what ROLLBACK TO must put back."""

    def __init__(self, name: str, request: int, attempt: Attempt, guards: GuardSet | None) -> None:
        self.name = name
        self.request = request
        self.statement_count = attempt.statement_count
        self.write_count = attempt.write_count
        self.tagged_rows = attempt.tagged_rows
        self.guards = None if guards is None else guards.copy()


class Transaction:
    def __init__(self, session_id: str, session_key: str) -> None:
        self.block = Block(session_key)
        self.attempt = Attempt(session_id, 1)
        self.savepoints: list[Savepoint] = []
        self.guards: GuardSet | None = None  # once they have seen the transaction
        self.commit: Commit | None = None  # once it has reached its commit, or a preview
        self.preview: Preview | None = None
        self.ends_read_only = False  # so that a cursor WITH HOLD cannot write during COMMIT
        self.follow_up: list[InternalQuery] | None = (
            None  # to be sent right behind the statement at hand
        )
        self.memory = Memory(False)
        self.is_pinned = False  # the profile's pinned settings are known to be in force
        self.pinned_session_in = (
            0  # the request that set them beyond its transaction, until that is undone
        )
        self.follows_generation = 0  # the proxy's policy when the transaction before it ended

    def set_guards(self, guards: GuardSet) -> None:
        self.guards = guards

    def return_guards_to(self, savepoint: Savepoint) -> list[InternalQuery]:
        """Gives what must follow the ROLLBACK TO."""
        if self.guards is None:
            return []
        self.guards.note_transaction_id()
        saved = savepoint.guards
        guards = self.guards = GuardSet(self.guards.work) if saved is None else saved.copy()
        return guards.after_rollback_to()

    def start_commit(self, guards: GuardSet) -> Commit:
        commit = self.commit = Commit(guards)
        return commit

    def start_preview(self, guards: GuardSet) -> Preview:
        preview = self.preview = Preview(guards.work, self.start_commit(guards))
        return preview

    def end_read_only(self) -> None:
        self.ends_read_only = True

    def set_follow_up(self, statements: list[InternalQuery] | None) -> None:
        self.follow_up = statements

    def set_pinned(self, is_pinned: bool) -> None:
        self.is_pinned = is_pinned

    def pin_session_in(self, request: int) -> None:
        self.pinned_session_in = request
        self.is_pinned = False

    def show_data(self, data: bytes) -> None:
        if self.guards is not None:
            self.guards.on_data(data)

    def forget_guards_memory(self) -> None:
        self.memory = Memory(True)

    def add_savepoint(self, name: str, request: int) -> None:
        self.savepoints.append(Savepoint(name, request, self.attempt, self.guards))

    def find_savepoint(self, name: str) -> int:
        """Its depth, from 0; -1 if there is none."""
        depth = len(self.savepoints) - 1
        while depth >= 0 and self.savepoints[depth].name != name:
            depth -= 1
        return depth

    def keep_savepoints(self, count: int) -> None:
        del self.savepoints[count:]

    def reset(self, renew_attempt: bool, generation: int) -> None:
        self.follows_generation = generation
        self.is_pinned = False
        if self.guards is not None:
            self.guards.note_transaction_id()
            if self.commit is not None:
                self.commit.end()
            self.guards = self.commit = self.preview = self.follow_up = None
            self.ends_read_only = False
        if self.savepoints:
            self.savepoints.clear()
        if renew_attempt:
            self.attempt = Attempt(self.attempt.session_id, self.attempt.number + 1)
