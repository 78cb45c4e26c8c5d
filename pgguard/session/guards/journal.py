"""journal = true: has the server record changed rows, and seals the record at the commit."""

from typing import ClassVar, Final

from pgguard.ledger import journal_calls as calls
from pgguard.ledger.calls import MISSING_SQLSTATES, TRANSACTION_ID
from pgguard.ledger.effects import find_effects
from pgguard.ledger.journal_calls import Summary
from pgguard.policy.decide.block import Writing, is_write
from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.policy.decide.rules import Coverage
from pgguard.policy.file.model import Profile
from pgguard.session.guards import markers
from pgguard.session.guards.base import SEALING, WAIT, Guard, Refused, Rounds, Work, send
from pgguard.session.guards.deferred import DeferredTriggers
from pgguard.session.guards.survey import Survey
from pgguard.session.server.own import Own
from pgguard.sql.facts import Kind, Statement
from pgguard.sql.settings import ALL
from pgguard.wire.errors import Error

NOTHING_RECORDED: Final = "it changed no row that the journal could record"
# The server's locks show these, unless what they make is temporary, and then it does not matter.
_SEEN_BY_LOCKS: Final = ("CREATE TABLE", "SELECT INTO", "CREATE VIEW", "CREATE INDEX")
_CALLS: Final = (calls.START, calls.SUMMARY, calls.SEAL, calls.FINISH)
_FAULTS: Final = {
    calls.SWITCHED_OFF_SQLSTATE: "switched the journal off",
    calls.READ_ONLY_SQLSTATE: "turned read-only after a write",
}


class Installation:
    """Whether the session has seen that its database has a journal."""

    def __init__(self) -> None:
        self.is_known = False

    def learn(self, is_installed: bool) -> None:
        self.is_known = is_installed


class Journal(Guard):
    order: ClassVar[int] = 11
    needs: ClassVar[tuple[type[Guard], ...]] = (DeferredTriggers,)

    @staticmethod
    def coverage(profile: Profile) -> Coverage:
        return Coverage.ALL if profile.journal else Coverage.NONE

    def __init__(self, work: Work) -> None:
        super().__init__(work)
        # From the second round before the commit, if another guard can have a use for it.
        self.summary: Summary | None = None
        self._installation = work.memory.recall(Installation)
        self._begins_with_write = False
        self._is_wanted = False
        self._may_be_reset = False
        self._definition = ""  # the first command whose effect no row holds
        self._definition_at: dict[int, str] = {}
        self._finish: Own | None = None

    def want_summary(self) -> None:
        self._is_wanted = True

    def at_begin(self, first: Statement | None) -> Rounds:
        if first is not None:
            self._begins_with_write = is_write(first)
            yield [Own(calls.START_WITHOUT_SNAPSHOT, awaited=False)]

    def before_first_query(self) -> Rounds:
        if not (self._installation.is_known or self._begins_with_write):
            installed = Own(calls.IS_INSTALLED)
            yield [installed]
            self._installation.learn(installed.value() == b"t")

    def before_write(self, statement: Statement, identity: bytes) -> Rounds | None:
        if statement.kind is Kind.DDL or statement.kind is Kind.ADMIN:
            if not (self._definition or statement.may_commit or statement.temporary):
                if not statement.command.startswith(_SEEN_BY_LOCKS):
                    self._definition = statement.command
        if is_write(statement) and not self._installation.is_known:
            self._installation.learn(True)  # or else this fails, and the write is skipped
            return send(Own(calls.START, awaited=False))
        return send(Own(calls.START_WITHOUT_SNAPSHOT, awaited=False)) if self._was_reset() else None

    def before_savepoint(self, depth: int) -> Rounds | None:
        self._definition_at[depth] = self._definition
        return None

    def after_rollback_to(self, depth: int) -> Rounds | None:
        self._definition = self._definition_at[depth]
        return None

    def before_commit(self) -> Rounds | None:
        work = self.work
        if not work.has_run_a_query:
            return None
        if not self._installation.is_known:
            return self._pass_only_reads()
        has_marker = work.block.active_key() or work.profile.duplicate_window
        if self._is_wanted or has_marker or work.find(Survey) is not None:
            return self._sum_up_then_seal()
        return self._finish_at_once(work.block.has_written() and not work.server.is_at_rest())

    def on_end(self) -> None:
        if self._finish is not None and not self._finish.failed:
            self._enter(self._finish)

    def on_error(self, own: Own, error: Error) -> Rounds | None:
        if own.sql == calls.START:
            self._installation.learn(False)
        if own.sql in _CALLS and error.sqlstate in MISSING_SQLSTATES:
            self._installation.learn(False)
            raise _missing()
        if own.sql in _CALLS and error.sqlstate in _FAULTS:
            raise _unrecorded(error.sqlstate)
        return None

    def _was_reset(self) -> bool:
        """RESET ALL ends the recording. After a write it is refused; before, recording restarts."""
        attempt = self.work.attempt
        if not self._may_be_reset and self.work.block.writing is not Writing.CERTAIN:
            is_unlisted = attempt.statement_count > len(attempt.statements)
            self._may_be_reset = is_unlisted or any(ALL in s.settings for s in attempt.statements)
        return self._may_be_reset

    def _restart(self) -> list[Own]:
        return [Own(calls.START_WITHOUT_SNAPSHOT, awaited=False)] if self._was_reset() else []

    def _pass_only_reads(self) -> Rounds:
        written = Own(TRANSACTION_ID)
        yield [written]
        if written.value():
            raise _missing()

    def _finish_at_once(self, lacks_counts: bool) -> Rounds:
        if lacks_counts:
            yield WAIT
        yield SEALING
        self._finish = self._seal(calls.FINISH, self._why_not_by_text())
        yield [*self._restart(), self._finish]

    def _sum_up_then_seal(self) -> Rounds:
        answer = Own(calls.SUMMARY, (self.work.attempt.id.encode(),))
        yield [*self._restart(), answer]
        why_not = self._enter(answer)
        summary = self.summary
        if summary is None:
            return
        if not summary.recording:
            raise _unrecorded(calls.SWITCHED_OFF_SQLSTATE)
        yield SEALING
        if summary.stored:
            yield [self._seal(calls.SEAL, why_not)]
        elif self._definition:
            yield [self._seal(calls.FINISH, why_not)]

    def _seal(self, sql: bytes, why_not: str | None) -> Own:
        reason = None if why_not is None else self.work.dialect.encode(why_not)
        return Own(sql, (markers.stored_receipt(self.work), reason), awaited=False)

    def _why_not_by_text(self) -> str | None:
        return f"it ran {self._definition}" if self._definition else None

    def _enter(self, answer: Own) -> str | None:
        """Puts the summary in the receipt, and gives the reason that the work cannot be undone."""
        attempt = self.work.attempt
        if not answer.rows:
            attempt.note_undoable(NOTHING_RECORDED)
            return NOTHING_RECORDED
        summary = self.summary = Summary(self.work.dialect.decode(answer.value()))
        survey = self.work.find(Survey)
        changes = [] if survey is None else survey.changes
        changed = None if survey is None else {change.oid for change in changes}
        why_not = summary.why_not(changed) or self._why_not_by_text()
        if why_not is None and not summary.stored:
            why_not = NOTHING_RECORDED
        attempt.note_transaction_id(summary.xid or "")
        attempt.note_undoable(why_not)
        effects = find_effects(summary, changes)
        is_whole = all(
            each.recorded or not (each.counted or each.altered) for each in summary.tables
        )
        if effects or (survey is None and not is_whole):
            attempt.note_writing()
        if survey is not None or is_whole:
            attempt.note_changes({e.name: e.rows for e in effects if e.changes_anything()})
        return why_not


def _missing() -> Refused:
    return Refused(
        Refusal(
            Rule.JOURNAL_MISSING,
            "The policy has every write recorded in the journal, and this database has no usable "
            "one.",
            "Stop, and ask an operator to run: pgguard ledger install --dsn <this database>, and "
            "then: pgguard journal watch --dsn <this database> <tables>",
        )
    )


def _unrecorded(sqlstate: str) -> Refused:
    return Refused(
        Refusal(
            Rule.NOT_ALLOWED,
            f"This transaction {_FAULTS[sqlstate]}, and the policy has every write recorded.",
            "Send the whole unit again without that. If a function of the database does it, stop "
            "and tell an operator.",
        )
    )
