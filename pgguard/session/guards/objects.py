"""Finds out what became of the tables, columns and schemas that the transaction found there."""

from typing import ClassVar, Final

from pgguard.ledger import catalog
from pgguard.ledger.catalog import Hints, Locked, Reshaping
from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.policy.decide.rules import Coverage
from pgguard.policy.file.model import Profile
from pgguard.session.guards.base import Guard, Refused, Rounds, Work
from pgguard.session.guards.deferred import DeferredTriggers
from pgguard.session.server.own import Own
from pgguard.sql.facts import Kind, Statement
from pgguard.sql.lexer import REDACTED_LENGTH
from pgguard.wire.errors import Error

_NO_SUCH_CURSOR: Final = "34000"
_NOTHING: Final = Locked("[[], [], [], [], []]")


class Objects(Guard):
    order: ClassVar[int] = 12
    needs: ClassVar[tuple[type[Guard], ...]] = (DeferredTriggers,)

    @staticmethod
    def coverage(profile: Profile) -> Coverage:
        return Coverage.NONE

    def __init__(self, work: Work) -> None:
        super().__init__(work)
        # These two are known from the third round before the commit.
        self.earlier = _NOTHING
        self.reshapings: list[Reshaping] = []
        self._hints = Hints()
        self._has_begun = False
        self._has_cursor = False
        self._had_cursor: dict[int, bool] = {}
        self._blind_spots: list[Own] = []  # each asks what happened while there was no cursor

    def at_begin(self, first: Statement | None) -> Rounds | None:
        self._has_begun = first is not None
        return None

    def before_write(self, statement: Statement, identity: bytes) -> Rounds:
        # Not sooner: CREATE INDEX CONCURRENTLY would wait for the snapshot of an idle reader.
        if not self._has_cursor:
            is_late = self.work.follows_a_query()
            batch = [Own(catalog.HAS_RESHAPED, awaited=False)] if is_late else []
            self._blind_spots = [own for own in self._blind_spots if own.due or own.rows] + batch
            self._has_cursor = True
            yield [*batch, Own(catalog.DECLARE_EARLIER, awaited=False)]
        if statement.truncates:
            self._hints.note_truncation([table.name for table in statement.targets])
        elif statement.destroys:
            if "using" in statement.redacted.lower() or len(statement.redacted) >= REDACTED_LENGTH:
                self._hints.note_using()
        elif statement.kind is not Kind.DDL and not statement.plain:
            self._hints.note_code()

    def before_savepoint(self, depth: int) -> Rounds | None:
        self._had_cursor[depth] = self._has_cursor
        return None

    def after_rollback_to(self, depth: int) -> Rounds | None:
        self._has_cursor = self._had_cursor.get(depth, False)
        return None

    def before_close_all(self) -> Rounds | None:
        self._has_cursor = False
        self._had_cursor.clear()
        return None

    def before_commit(self) -> Rounds:
        if not self._has_begun:
            return
        earlier = Own(catalog.FETCH_EARLIER if self._has_cursor else catalog.NOW)
        yield [earlier]
        if not earlier.rows:
            raise Refused(_unverifiable())
        self.earlier = self._read(earlier)
        if self.earlier.holds_any and not self._has_cursor:
            self._blind_spots.append(Own(catalog.HAS_RESHAPED))
            yield self._blind_spots[-1:]
        if any(own.rows for own in self._blind_spots):
            raise Refused(_unverifiable())
        if not self._has_cursor:
            return
        now = None
        if not all(each.is_gone for each in self.earlier.relations):
            own = Own(catalog.NOW)
            yield [own]
            now = self._read(own)
        self.reshapings = catalog.compare(self.earlier, now, self._hints)

    def on_error(self, own: Own, error: Error) -> Rounds | None:
        if own.sql == catalog.FETCH_EARLIER and error.sqlstate == _NO_SUCH_CURSOR:
            raise Refused(_unverifiable())
        return None

    def _read(self, own: Own) -> Locked:
        return Locked(self.work.dialect.decode(own.value()))


def _unverifiable() -> Refusal:
    return Refusal(
        Rule.CHECK_FAILED,
        "What this transaction dropped or altered cannot be verified, because a view did that, "
        "or it closed or moved pgguard's cursors.",
        "Send those changes as statements of their own, and without CLOSE ALL.",
    )
