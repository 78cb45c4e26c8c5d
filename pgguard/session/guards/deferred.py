"""Fires deferred triggers ahead of the COMMIT, so that checks see them and timeouts stop them."""

from typing import ClassVar

from pgguard.policy.decide.rules import Coverage
from pgguard.policy.file.model import Profile
from pgguard.session.guards.base import Guard, Rounds, Work
from pgguard.session.server.own import Own


class DeferredTriggers(Guard):
    order: ClassVar[int] = 5

    @staticmethod
    def coverage(profile: Profile) -> Coverage:
        is_timed = profile.statement_timeout or profile.transaction_timeout
        return Coverage.ON_DEMAND if is_timed else Coverage.NONE

    def before_commit(self) -> Rounds:
        if self.work.has_run_a_query and (
            self.work.block.has_written() or self.work.rules.guards_all
        ):
            yield [fire(self.work)]


def fire(work: Work) -> Own:
    """Under a timeout, no COMMIT may be queued behind it."""
    is_timed = work.rules.times_statements
    return Own(b"SET CONSTRAINTS ALL IMMEDIATE", awaited=is_timed, shows_notices=True)
