"""A transaction's guards, and the order in which they see each statement.

All that they keep is what ROLLBACK TO must put back, so a savepoint is one `copy()` of the set.
"""

from collections.abc import Generator
from hashlib import sha256
from typing import Final

from pgguard.policy.decide.block import could_write, is_write
from pgguard.schema import calls
from pgguard.session.guards import journal, keeping, keys, ledger, sequences, temporary
from pgguard.session.guards.counting import Counting
from pgguard.session.guards.first_values import FirstValues
from pgguard.session.guards.repeats import Digest
from pgguard.session.guards.reshaping import Reshaping, needs_picture
from pgguard.session.guards.scope import Scopes
from pgguard.session.guards.sweeps import Sweeps
from pgguard.session.guards.transcript import Transcript
from pgguard.session.guards.work import WAIT, Work
from pgguard.session.state.internal import Exchange, InternalQuery
from pgguard.session.state.sources import Source
from pgguard.sql.facts import Control, Kind, Statement
from pgguard.sql.settings import ALL

_NOTHING: Final[list[InternalQuery]] = []


class GuardSet:
    """A guard is None where the profile has no use for it."""

    def __init__(self, work: Work) -> None:
        rules = work.rules
        self.work = work
        self.counting = Counting() if rules.gathers else None
        self.reshaping = Reshaping() if rules.guards_all else None
        self.sweeps = Sweeps() if rules.weighs_losses else None
        self.first_values = FirstValues(work) if rules.has_checks else None
        self.scopes = Scopes() if rules.compares_work else None
        self.transcript = Transcript() if rules.reads_work else None
        self.digest = Digest(sha256(), sha256()) if rules.has_window else None
        self.keeping: keeping.Keeping | None = None  # until a statement destroys something
        self.key_claim: InternalQuery | None = None
        self.definition = ""  # the first command whose effect neither rows nor relations show

    def copy(self) -> "GuardSet":
        copy = GuardSet(self.work)
        copy.counting = self.counting and self.counting.copy()
        copy.reshaping = self.reshaping and self.reshaping.copy()
        copy.sweeps = self.sweeps and self.sweeps.copy()
        copy.first_values = self.first_values and self.first_values.copy()
        copy.scopes = self.scopes and self.scopes.copy()
        copy.transcript = self.transcript and self.transcript.copy()
        copy.digest = self.digest and self.digest.copy()
        copy.key_claim, copy.definition = self.key_claim, self.definition
        copy.keeping = self.keeping
        return copy

    def before_first_query(self) -> list[InternalQuery]:
        """The soonest that a guard may send a query: that takes the transaction's snapshot."""
        if self.counting is None:
            return _NOTHING
        return [*ledger.check(self.work), *self.counting.begin(self.work)]

    def after_rollback_to(self) -> list[InternalQuery]:
        """For a copy of the set as it was at the savepoint."""
        if self.counting is None or not self.work.has_run_a_query:
            return _NOTHING
        if self.counting.has_begun():
            return self.counting.after_rollback_to(self.work)
        return self.counting.begin(self.work)

    def before_statement(
        self, statement: Statement, identity: bytes
    ) -> Generator[list[InternalQuery], None, list[InternalQuery]]:
        """Gives what must be sent right behind the statement."""
        work = self.work
        if statement.control is Control.SAVEPOINT:
            if self.counting is not None and (batch := self.counting.before_savepoint(work)):
                yield batch
            return _NOTHING
        if statement.command == "CLOSE" and not statement.name and self.first_values is not None:
            yield from self.first_values.before_close_all()
        if work.rules.journals and ALL in statement.settings:
            return [InternalQuery(calls.RESUME_RECORDING, awaited=False)]
        writes = self.sees_as_write(statement)
        if writes:
            yield from self._before_write(statement, identity)
        elif self.transcript is not None and statement.kind is Kind.READ:
            self.transcript.note_read()
        if statement.holds_cursor or (writes and not statement.plain):
            work.note_possible_cursor()
        if writes and not statement.plain:
            yield from sequences.before_call(work, statement)
        if self.reshaping is None or not needs_picture(work, statement, writes):
            if self.sweeps is not None and statement.sweeps:
                yield from self.sweeps.before_write(work, statement)
            return _NOTHING
        return (yield from self._before_possible_ddl(statement, self.reshaping))

    def sees_as_write(self, statement: Statement) -> bool:
        """Under READ ONLY the ledger cannot be written, and a read that writes is caught anyway."""
        if is_write(statement):
            return True
        work = self.work
        return could_write(statement) and not (work.rules.read_only or work.block.began_read_only())

    def _before_write(self, statement: Statement, identity: bytes) -> Exchange:
        work = self.work
        rules = work.rules
        is_exempt = rules.is_exempt(statement)
        work.note_write(identity, is_exempt)
        if (rules.journals or rules.asks) and is_write(statement):
            if not ledger.is_checked(work):
                yield WAIT
            ledger.require_fit_for_writes(work)
        if temporary.may_concern(work, statement):
            yield from temporary.before_write(work, statement)
        if self.counting is not None:
            work.memory.unflushed.count(statement)
            if self.first_values is not None:
                yield from self.first_values.before_write(statement, self.counting)
        if (
            rules.journals
            and not self.definition
            and journal.defines_more_than_relations(statement)
        ):
            self.definition = statement.command
        if self.scopes is not None:
            if self.transcript is not None and self.transcript.is_full():
                yield WAIT
                self.transcript.written(work)
            if batch := self.scopes.before_write(work):
                yield batch
            if self.transcript is not None and self.scopes.latest is not None:
                self.transcript.add_write(statement, identity, self.scopes.latest)
        if self.digest is not None:
            self.digest.add_write(statement, identity, is_exempt)
        key = statement.key or work.block.active_key()
        # Under READ ONLY, Postgres is left to reject the write. Else the commit claims the key.
        if key and self.key_claim is None and not work.block.began_read_only():
            yield [self.claim_key(key, statement.digest or work.block.digest)]

    def _before_possible_ddl(
        self, statement: Statement, reshaping: Reshaping
    ) -> Generator[list[InternalQuery], None, list[InternalQuery]]:
        assert self.counting is not None
        yield from reshaping.catch_up(self.work, self.counting)
        was_empty: dict[int, bool] = {}
        if self.sweeps is not None:
            self.sweeps.forget_names()
            was_empty = yield from self.sweeps.before_write(self.work, statement)
        ahead, behind = reshaping.around(statement, was_empty)
        kept = keeping.before_statement(self.work, statement, reshaping.count, self.keeping)
        if kept is not None and kept is not self.keeping:
            self.keeping = kept
            ahead, behind = ahead + kept.ahead, behind + kept.behind
        yield ahead
        return behind

    def claim_key(self, key: str, digest: str) -> InternalQuery:
        claim = self.key_claim = keys.claim(self.work, key, digest)
        return claim

    def on_source(self, source: Source, definition: bytes | None) -> None:
        if self.transcript is not None:
            self.transcript.add_source(source, definition)

    def on_data(self, data: bytes) -> None:
        """COPY data, as it passes."""
        if self.transcript is not None:
            self.transcript.add_data(data)
        if self.digest is not None:
            self.digest.add_data(data)

    def note_transaction_id(self) -> None:
        # It may run once the work has committed, when no answer is a reason to fail.
        if self.key_claim is not None:
            self.work.attempt.note_transaction_id(self.work.text_of(self.key_claim))
