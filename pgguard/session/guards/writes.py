"""Finds out whether functions that might have written did."""

from typing import ClassVar

from pgguard.ledger import survey
from pgguard.policy.decide.block import Writing
from pgguard.policy.decide.rules import Coverage
from pgguard.policy.file.model import Profile
from pgguard.session.guards.base import Guard, Rounds
from pgguard.session.server.own import Own


class Writes(Guard):
    order: ClassVar[int] = 15

    @staticmethod
    def coverage(profile: Profile) -> Coverage:
        return Coverage.ON_DEMAND

    def before_commit(self) -> Rounds:
        block = self.work.block
        attempt = self.work.attempt
        holds_marker = bool(block.active_key()) and "READ ONLY" not in block.modes
        if block.writing is not Writing.POSSIBLE or holds_marker:
            return
        written = Own(survey.HAS_WRITTEN)
        yield [written]
        if written.value() == b"f" and attempt.write_count and not attempt.changed_rows:
            attempt.wrote_nothing()

    def wrote(self) -> bool:
        """Known from the second round before the commit."""
        attempt = self.work.attempt
        return attempt.write_count > 0 or bool(attempt.changed_rows)
