"""Finds out whether functions that might have written did."""

from typing import ClassVar

from pgguard.ledger import survey
from pgguard.policy.decide.block import Writing
from pgguard.policy.decide.rules import Coverage
from pgguard.policy.file.model import Profile
from pgguard.session.guards.base import Guard, Rounds, Work
from pgguard.session.server.own import Own
from pgguard.sql.facts import Statement


class Writes(Guard):
    order: ClassVar[int] = 15

    @staticmethod
    def coverage(profile: Profile) -> Coverage:
        return Coverage.ON_DEMAND

    def __init__(self, work: Work) -> None:
        super().__init__(work)
        self._has_exempt = False
        self._has_other = False

    def before_write(self, statement: Statement, identity: bytes) -> Rounds | None:
        if self.work.rules.is_exempt(statement):
            self._has_exempt = True
        else:
            self._has_other = True
        return None

    def is_exempt(self) -> bool:
        """Whether all its visible writes were to autocommit_tables."""
        return self._has_exempt and not self._has_other

    def before_commit(self) -> Rounds:
        block = self.work.block
        attempt = self.work.attempt
        holds_marker = bool(block.active_key()) and not block.began_read_only()
        if block.writing is not Writing.POSSIBLE or holds_marker:
            return
        written = Own(survey.HAS_WRITTEN)
        if attempt.may_have_asked_for_xid():
            written = Own(survey.HAS_WRITTEN_BEYOND_XID)
        yield [written]
        attempt.note_transaction_id(self.work.dialect.decode(written.row(2)[1]))
        if written.value() == b"f" and attempt.write_count and not attempt.changed_rows:
            attempt.wrote_nothing()

    def wrote(self) -> bool:
        """Known from the second round before the commit."""
        attempt = self.work.attempt
        return attempt.write_count > 0 or bool(attempt.changed_rows)
