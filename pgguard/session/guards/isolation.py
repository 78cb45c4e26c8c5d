"""Raises a transaction's isolation level to the profile's `isolation`, and never lowers it."""

from typing import ClassVar, Final

from pgguard.policy.decide.block import Wrapper
from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.policy.decide.rules import Coverage
from pgguard.policy.file.model import Profile
from pgguard.session.guards.base import Guard, Refused, Rounds
from pgguard.session.server.own import Own
from pgguard.sql.facts import Name, Statement

_SHOW: Final = b"SHOW transaction_isolation"
_OUTCOME: Final = Name("pgguard", "outcome")


class Isolation(Guard):
    order: ClassVar[int] = 1  # any other guard's query would fix the level

    @staticmethod
    def coverage(profile: Profile) -> Coverage:
        return Coverage.WRITES if profile.isolation else Coverage.NONE

    def at_begin(self, first: Statement | None) -> Rounds:
        # outcome() needs a fresh snapshot, so it works only at READ COMMITTED.
        if first is None or _OUTCOME in first.functions:
            return
        shown = Own(_SHOW)
        yield [shown]
        if not self._is_enough(shown.value()):
            level = (self.work.profile.isolation or "").upper().encode()
            yield [Own(b"SET TRANSACTION ISOLATION LEVEL " + level, awaited=False)]

    def before_commit(self) -> Rounds:
        block = self.work.block
        if not block.has_written() or block.wrapper is Wrapper.READ_ONLY:
            return
        shown = Own(_SHOW)
        yield [shown]
        if not self._is_enough(shown.value()):
            raise Refused(
                Refusal(
                    Rule.NOT_ALLOWED,
                    f"This transaction ran below the {self.work.profile.isolation} isolation that "
                    "the policy requires.",
                    "Send the whole unit again, without lowering its isolation level, and ask "
                    "pgguard.outcome() in a transaction of its own.",
                )
            )

    def _is_enough(self, level: bytes) -> bool:
        return level == b"serializable" or level.decode() == self.work.profile.isolation
