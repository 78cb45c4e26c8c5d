"""The one way for a guard to ask what the transaction changed."""

from typing import ClassVar

from pgguard.ledger.effects import Effect, find_effects
from pgguard.policy.decide.rules import Coverage
from pgguard.policy.file.model import Profile
from pgguard.session.guards.base import Guard
from pgguard.session.guards.journal import Journal
from pgguard.session.guards.survey import Survey


class Effects(Guard):
    """Its answers are known from the second round before the commit."""

    order: ClassVar[int] = 12
    needs: ClassVar[tuple[type[Guard], ...]] = (Survey,)

    @staticmethod
    def coverage(profile: Profile) -> Coverage:
        return Coverage.NONE

    def written(self) -> list[Effect]:
        """Every table in which a row was written, even to the values that it had."""
        journal = self.work.find(Journal)
        summary = None if journal is None else journal.summary
        return find_effects(summary, self.work.peer(Survey).changes)

    def changed(self) -> list[Effect]:
        """The tables that a commit would leave different."""
        return [effect for effect in self.written() if effect.changes_anything()]
