"""max_rows_changed, by the server's own count."""

from typing import ClassVar

from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.policy.decide.rules import Coverage
from pgguard.policy.decide.wording import count_of
from pgguard.policy.file.model import Profile
from pgguard.session.guards.base import WAIT, Guard, Refused, Rounds
from pgguard.session.guards.survey import Survey


class RowCap(Guard):
    order: ClassVar[int] = 20
    needs: ClassVar[tuple[type[Guard], ...]] = (Survey,)

    @staticmethod
    def coverage(profile: Profile) -> Coverage:
        return Coverage.ALL if profile.max_rows_changed else Coverage.NONE

    def before_commit(self) -> Rounds:
        yield WAIT
        changes = self.work.peer(Survey).changes
        cap = self.work.profile.max_rows_changed or 0
        total = sum([change.rows for change in changes])
        emptied = [change.name for change in changes if change.emptied]
        if emptied:
            happened = f"truncated or rewrote {emptied[0]}"
        elif total > cap:
            largest = sorted(changes, key=lambda change: -change.rows)[:3]
            tables = ", ".join([f"{change.rows} in {change.name}" for change in largest])
            happened = (
                f"changed {count_of(total, 'row')}, triggers and cascades included ({tables})"
            )
        else:
            return
        raise Refused(
            Refusal(
                Rule.TOO_MANY_ROWS,
                f"This transaction {happened}, and may change at most {count_of(cap, 'row')}.",
                "Check the WHERE clause and what cascades from it. If so large a change is really "
                "meant, stop and ask an operator.",
            )
        )
