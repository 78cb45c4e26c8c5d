"""Holds a read-only profile's transactions, and read-only wrappers, to their word."""

from typing import ClassVar, Final

from pgguard.ledger import calls, survey
from pgguard.policy.decide import wording
from pgguard.policy.decide.block import Writing
from pgguard.policy.decide.rules import Coverage
from pgguard.policy.file.model import Profile
from pgguard.session.guards.base import Guard, Refused, Rounds
from pgguard.session.server.own import Own
from pgguard.sql.facts import Statement
from pgguard.wire.errors import Error

_STOP_IF_USED_XID: Final = b"SELECT %b WHERE (%b)" % (calls.STOP, survey.USED_XID)


class ReadOnly(Guard):
    order: ClassVar[int] = 0

    @staticmethod
    def coverage(profile: Profile) -> Coverage:
        return Coverage.WRITES if profile.read_only else Coverage.ON_DEMAND

    def at_begin(self, first: Statement | None) -> Rounds | None:
        return _set_read_only() if self.work.rules.read_only and first is not None else None

    def before_commit(self) -> Rounds:
        # READ ONLY lets some writes through, and a function can lift it.
        if self.work.rules.read_only or self.work.block.writing is Writing.BLOCKED:
            has_asked = self.work.attempt.may_have_asked_for_xid()
            yield [Own(_STOP_IF_USED_XID if has_asked else calls.STOP_IF_WRITTEN, awaited=False)]

    def on_error(self, own: Own, error: Error) -> Rounds | None:
        work = self.work
        if own.sql in (calls.STOP_IF_WRITTEN, _STOP_IF_USED_XID) and calls.is_stop(error):
            work.block.reveal_write()
            work.attempt.note_writing()
            raise Refused(wording.hidden_write(work.rules.read_only, work.rules.require_key))
        return None


def _set_read_only() -> Rounds:
    yield [Own(b"SET TRANSACTION READ ONLY", awaited=False)]
