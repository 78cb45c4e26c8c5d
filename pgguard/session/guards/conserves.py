"""The `conserves` check, which adds up the journal's rows and reads no table."""

import json
from typing import ClassVar

from pgguard.ledger import journal_calls as calls
from pgguard.ledger.effects import written_among
from pgguard.policy.decide.rules import Coverage
from pgguard.policy.file.model import Check, Profile
from pgguard.session.guards.base import WAIT, Guard, Rounds
from pgguard.session.guards.checks import RESEND
from pgguard.session.guards.effects import Effects
from pgguard.session.guards.first_values import CANNOT_RUN, check_failed
from pgguard.session.server.own import Own


class Conserves(Guard):
    order: ClassVar[int] = 31
    needs: ClassVar[tuple[type[Guard], ...]] = (Effects,)

    @staticmethod
    def coverage(profile: Profile) -> Coverage:
        return Coverage.ALL if any(check.conserves for check in profile.checks) else Coverage.NONE

    def before_commit(self) -> Rounds:
        yield WAIT
        work = self.work
        written = work.peer(Effects).written()
        asked = [
            (check, self._ask(check))
            for check in work.profile.checks
            if check.conserves and written_among(check.tables, written)
        ]
        if asked:
            yield [own for _, own in asked]
        for check, own in asked:
            work.attempt.note_check(check.name, False)
            self._judge(check, own)
            work.attempt.note_check(check.name, True)

    def _ask(self, check: Check) -> Own:
        encode = self.work.dialect.encode
        return Own(
            calls.SUM_CHANGE, (json.dumps(check.tables).encode(), encode(check.conserves or ""))
        )

    def _judge(self, check: Check, answer: Own) -> None:
        decode = self.work.dialect.decode
        holds, change, problem, subject = [decode(value or b"") for value in answer.row(4)]
        if problem:
            cause = calls.SUM_PROBLEMS[problem].format(subject=subject)
            advice = CANNOT_RUN
            if problem == "unrecorded":
                advice = "Change those rows in a transaction with no DDL, TRUNCATE or LOCK on them."
            raise check_failed(check, f"it cannot add up {check.conserves}, as {cause}", advice)
        if holds != "t":
            raise check_failed(
                check, f"the sum of {check.conserves} changed by {change[:80]}", RESEND
            )
