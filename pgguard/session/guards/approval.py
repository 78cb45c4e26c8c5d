"""Holds work for a person's approval, and lets approved work commit once."""

from typing import ClassVar

from pgguard.ledger import calls as ledger_calls
from pgguard.ledger import journal_calls
from pgguard.ledger.approvals import calls
from pgguard.policy.decide.rules import Coverage
from pgguard.policy.file.model import Profile
from pgguard.session.guards import requesting
from pgguard.session.guards.base import LAST, Guard, Refused, Rounds, Work
from pgguard.session.guards.effects import Effects
from pgguard.session.guards.objects import Objects
from pgguard.session.guards.preview import Preview
from pgguard.session.guards.requesting import Case
from pgguard.session.guards.transcript import Transcript
from pgguard.session.guards.writes import Writes
from pgguard.session.server.own import Own
from pgguard.sql.facts import Statement
from pgguard.wire.errors import Error


class Known:
    """What a session has learnt of the ledger."""

    def __init__(self) -> None:
        self.is_installed = False
        # Rows counted at SERIALIZABLE, which that level sees only once they are settled.
        self._unsettled = 0
        self._settling: Own | None = None

    def unsettled(self) -> int:
        if self._settling is not None and not self._settling.due:
            self._unsettled = 0
        return self._unsettled

    def count(self, rows: int) -> list[Own]:
        """Gives the statements that settle them."""
        self._unsettled = self.unsettled() + rows
        self._settling = Own(b"COMMIT")
        statements = (calls.BEGIN, calls.PATIENCE, calls.NOT_DURABLY, calls.SETTLE)
        return [*map(Own, statements), self._settling]


class Approval(Guard):
    order: ClassVar[int] = 60
    needs: ClassVar[tuple[type[Guard], ...]] = (Effects, Objects, Writes, Transcript)

    @staticmethod
    def coverage(profile: Profile) -> Coverage:
        return Coverage.ALL if profile.asks else Coverage.NONE

    def __init__(self, work: Work) -> None:
        super().__init__(work)
        self._known = work.memory.recall(Known)
        self._probe: Own | None = None

    def before_write(self, statement: Statement, identity: bytes) -> Rounds:
        if not self._known.is_installed and self._probe is None:
            self._probe = Own(calls.IS_INSTALLED, awaited=False)
            yield [self._probe]

    def before_commit(self) -> Rounds:
        yield LAST
        work = self.work
        if work.peer(Objects).earlier.wrote_requests:
            raise Refused(requesting.forgery())
        case = Case(work)
        if not (work.peer(Writes).wrote() or case.reasons):
            return
        # A framework's own state would use up the hour, and nobody could send it again.
        hourly = None if work.peer(Writes).is_exempt() else work.profile.approve_above_rows_per_hour
        if self._has_no_ledger() and not (case.reasons or hourly):
            self._previews(case, calls.FREE, "")
            return  # nothing needs approval, and there can be no earlier request
        unsettled = self._known.unsettled()
        limit = None if hourly is None else b"%d" % (hourly - unsettled)
        wanted = b"t" if case.reasons else b"f"
        facts = (case.written.digest(), case.changes, case.destroyed, wanted, limit)
        ask = Own(calls.ASK, (*facts, case.has_key, work.attempt.id.encode()))
        yield [ask]
        self._known.is_installed = True
        answer = ask.value()
        request, detail = [work.dialect.decode(value) for value in ask.row(3)[1:]]
        if answer == calls.HOURLY:
            case.note_hour(int(detail) + unsettled)
        elif answer == calls.EXCEEDED:
            case.note_excess(request, detail)
        if answer not in (calls.DENIED, calls.APPLIED) and self._previews(case, answer, request):
            return
        if answer == calls.APPROVED:
            work.attempt.note_approval(request)
        elif answer == calls.FREE_THEN_SETTLE:
            work.memory.leave_errand(self._known.count(case.rows))
        elif answer != calls.FREE:
            yield from self._hold(case, answer, request, detail)

    def on_error(self, own: Own, error: Error) -> Rounds | None:
        if own.sql == calls.ASK and error.sqlstate in ledger_calls.MISSING_SQLSTATES:
            raise Refused(requesting.no_ledger())
        return None

    def _has_no_ledger(self) -> bool:
        return self._probe is not None and not self._probe.due and not self._probe.rows

    def _previews(self, case: Case, answer: bytes, request: str) -> bool:
        """In a preview, which is rolled back, the answer is only told."""
        preview = self.work.find(Preview)
        if preview is None:
            return False
        is_needed = answer not in (calls.FREE, calls.FREE_THEN_SETTLE)
        status = answer.decode() if answer in (calls.APPROVED, calls.PENDING) else None
        if answer == calls.APPROVED:
            clause = f"it is approved, as the request {request}"
        elif answer == calls.PENDING:
            clause = f"it would need approval, for which the request {request} is waiting"
        elif is_needed:
            clause = f"it would need approval ({', '.join(case.labels)})"
        else:
            clause = "it would need no approval"
        facts = {"needed": is_needed, "reasons": case.reasons, "status": status}
        preview.add(clause, "approval", {**facts, "id": request if status else None})
        return True

    def _hold(self, case: Case, answer: bytes, request: str, detail: str) -> Rounds:
        if answer in (calls.PENDING, calls.DENIED, calls.APPLIED):
            raise Refused(requesting.by_status(self.work, case, answer, request, detail))
        if obstacle := case.obstacle():
            raise Refused(requesting.not_stored(case, obstacle))
        sample = None
        if self.work.profile.journal:
            sample = Own(journal_calls.SAMPLE)
            yield [sample]
        storing = requesting.store(self.work, case, sample.value() if sample else None)
        raise Refused(requesting.not_stored(case, "the ledger did not answer"), storing)
