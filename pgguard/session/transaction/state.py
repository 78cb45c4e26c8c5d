"""The transaction under way: its block, its record, its savepoints and its guards."""

from pgguard.policy.decide.block import Block
from pgguard.session.client.sources import Source
from pgguard.session.guards.base import Guard, Memory, Work
from pgguard.session.record.attempt import Attempt


class Savepoint:
    """One of the client's savepoints, with what ROLLBACK TO must put back."""

    def __init__(self, name: str, request: int, attempt: Attempt) -> None:
        self.name = name
        self.request = request
        self.statement_count = attempt.statement_count
        self.write_count = attempt.write_count
        self.tagged_rows = attempt.tagged_rows


class Transaction:
    def __init__(self, session_id: str, session_key: str) -> None:
        self.block = Block(session_key)
        self.attempt = Attempt(session_id, 1)
        self.savepoints: list[Savepoint] = []
        self.work: Work | None = None  # once the guards have seen the transaction
        self.memory = Memory(False)
        self.is_pinned = False  # the profile's pinned settings are known to be in force
        self.lent_in = 0  # the request that set them beyond its transaction, until that is undone
        self.follows_generation = 0  # the proxy's policy when the transaction before it ended

    def guards(self) -> list[Guard]:
        return [] if self.work is None else self.work.guards

    def start_work(self, work: Work) -> None:
        self.work = work

    def set_pinned(self, is_pinned: bool) -> None:
        self.is_pinned = is_pinned

    def lend_pins(self, request: int) -> None:
        self.lent_in = request
        self.is_pinned = False

    def show_source(self, source: Source, definition: bytes | None) -> None:
        for guard in self.guards():
            guard.on_source(source, definition)

    def show_data(self, data: bytes) -> None:
        for guard in self.guards():
            guard.on_data(data)

    def forget_guards_memory(self) -> None:
        self.memory = Memory(True)

    def add_savepoint(self, name: str, request: int) -> None:
        self.savepoints.append(Savepoint(name, request, self.attempt))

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
        if self.work is not None:
            self.work.dismiss_guards()
            self.work = None
        if self.savepoints:
            self.savepoints.clear()
        if renew_attempt:
            self.attempt = Attempt(self.attempt.session_id, self.attempt.number + 1)
