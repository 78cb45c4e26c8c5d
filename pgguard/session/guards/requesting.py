"""A transaction's case for approval, storing it as a request, and what the agent reads."""

import json
from typing import Final

from pgguard.evidence.headlines import effects_of, summary
from pgguard.evidence.model import Evidence
from pgguard.policy.commit.verdict import Verdict
from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.policy.decide.wording import first_few
from pgguard.schema import approval_calls as calls
from pgguard.schema.calls import BEGIN_AFRESH
from pgguard.schema.stored_work import StoredWork
from pgguard.session.guards import applying, repeats
from pgguard.session.guards.transcript import Transcript
from pgguard.session.guards.work import Refused, Work
from pgguard.session.state.internal import Exchange, InternalQuery

_NO_WAY_ROUND: Final = "Do not split or reword the work to get round this."
_MAX_DIFFERENCES_TOLD: Final = 3
_READS_BACK: Final = "it reads back a value that the database generates, and uses it"
_MAY_READ_BACK: Final = "it may use a value generated in a table that the journal does not record"
_LOST_DATA: Final = "its COPY data was too large to keep"
_RUN_AGAIN: Final = "run the job again from its start, and use the values that it gets then"


class Trial:
    """What binds the rows of work that is about to be rolled back. See `calls.BIND`."""

    def __init__(
        self, relations: list[int], binding: bytes, cells: bytes | None, reads_back: bool
    ) -> None:
        self.relations = relations
        self.binding = binding
        self.cells = cells
        self.reads_back = reads_back


class Case:
    """What the transaction did, and why that needs approval."""

    def __init__(
        self, work: Work, transcript: Transcript, evidence: Evidence, verdict: Verdict
    ) -> None:
        self.work = work
        self.evidence = evidence
        self.verdict = verdict
        # It is other work than what an approval of the same text was used for.
        self.is_new = bool(work.block.active_key())
        self.trial: Trial | None = None
        self.why_not_replayable = ""  # to follow "because"
        self.circumstances: bytes | None = None
        self.is_for_pgguard = False  # to run once it is approved, so the agent need not
        self._transcript = transcript
        # An approval that it goes beyond, and how.
        self._unused: str | None = None
        self._differences: list[dict[str, str]] = []
        self._replaces_unused = False

    def note_trial(self, trial: Trial) -> None:
        self.trial = trial
        if trial.reads_back:
            self.note_replayable(_READS_BACK)
        elif not self.written().has_all_data:
            self.note_replayable(_LOST_DATA)
        elif self._may_read_back_unseen(trial):
            self.note_replayable(_MAY_READ_BACK)

    def _may_read_back_unseen(self, trial: Trial) -> bool:
        if not any(t.inserted and t.oid not in trial.relations for t in self.evidence.tables):
            return False
        reads_between = 0 < self._transcript.writes_before_read < self._transcript.writes
        return reads_between or self.written().goes_on_after_returning()

    def note_replayable(self, why_not: str) -> None:
        self.why_not_replayable = why_not

    def note_session(self, answered: InternalQuery) -> None:
        work = self.work
        self.circumstances = applying.read_circumstances(work, answered)
        tie = applying.why_not_replayable(work, answered, self.written().text())
        self.note_replayable(self.why_not_replayable or tie)
        self.is_for_pgguard = applying.can_apply(work) and not self.why_not_replayable

    def note_applier(self, stored: bytes) -> None:
        """The request may be older than this attempt, or than a fault in the proxy's login."""
        self.is_for_pgguard = stored == calls.BY_PGGUARD and applying.can_apply(self.work)

    def applier(self) -> bytes:
        return calls.BY_PGGUARD if self.is_for_pgguard else calls.BY_AGENT

    def link(self, request: str) -> str | None:
        return self.work.setup.link(request, self.work.login.database)

    def note_unused(self, request: str, differences: list[dict[str, str]], replaces: bool) -> None:
        self._unused, self._differences, self._replaces_unused = request, differences, replaces
        how = "; ".join([each["words"] for each in differences[:_MAX_DIFFERENCES_TOLD]])
        if len(differences) > _MAX_DIFFERENCES_TOLD:
            how += f"; and it differs in {len(differences) - _MAX_DIFFERENCES_TOLD} more ways"
        reason = f"it goes beyond what was approved as {request}: {how}"
        self.verdict.ask("more than was approved", reason)

    def writes_before_read(self) -> bytes | None:
        writes = self._transcript.writes_before_read
        return b"%d" % writes if writes else None

    def effect(self) -> bytes:
        binding = "{}" if self.trial is None else self.work.dialect.decode(self.trial.binding)
        return self._json(
            {
                "binding": json.loads(binding),
                "why_not_replayable": self.why_not_replayable or None,
                "follows": self._unused,
                "replaces": self._unused if self._replaces_unused else None,
                "differences": self._differences,
            }
        )

    def rows_by_table(self) -> str:
        """Such as "delete 1,500 in public.a and update 2 in public.b", the largest first."""
        counts = [
            (rows, f"{action} {rows:,} in {table}")
            for table, actions in self._changes().items()
            for action, rows in actions.items()
        ]
        return first_few([words for _, words in sorted(counts, reverse=True)]) if counts else ""

    def note_spent(self) -> None:
        self.is_new = True

    def written(self) -> StoredWork:
        return self._transcript.written(self.work)

    def reasons(self) -> list[str]:
        """Each a clause about "it"."""
        return [breach.refusal.happened for breach in self.verdict.reasons]

    def changes(self) -> bytes:
        return self._json(self._changes())

    def destroyed(self) -> bytes:
        return self._json(self.verdict.destroyed)

    def losses(self) -> bytes:
        return self._json([item.as_json() for item in self.verdict.losses])

    def sentences(self) -> bytes:
        return self._json([f"{reason[0].upper()}{reason[1:]}." for reason in self.reasons()])

    def headline(self) -> str:
        losses = [item.as_json() for item in self.verdict.losses]
        return summary(effects_of(self._changes()), self.verdict.destroyed, losses)

    def obstacle(self) -> str:
        """Why nobody could be shown this work."""
        if not self.written().fits():
            return "its statements and values are over 16 MB"
        if not self._transcript.is_whole:
            return (
                "the text or values of one of its writes are not at hand: over 16 MB, a "
                "fast-path call, or prepared under an earlier policy, which reconnecting cures"
            )
        return "" if self._transcript.writes else "none of its statements shows a write"

    def detail(self, request: str, status: str, note: str) -> str:
        effect = {"changes": self._changes(), "destroyed": self.verdict.destroyed}
        facts: dict[str, object] = {"id": request, "status": status, **effect, "note": note or None}
        facts["losses"] = [item.as_json() for item in self.verdict.losses]
        facts["replayable"] = not self.why_not_replayable
        facts["applier"], facts["url"] = self.applier().decode(), self.link(request)
        if self._unused is not None:
            facts["follows"], facts["differences"] = self._unused, self._differences
        return json.dumps(facts, ensure_ascii=False)

    def _changes(self) -> dict[str, dict[str, int]]:
        return {table.name: table.by_action() for table in self.evidence.tables if table.rows}

    def _json(self, value: object) -> bytes:
        return self.work.dialect.encode(json.dumps(value, ensure_ascii=False))


def store(case: Case, sample: bytes | None) -> Exchange:
    """After the rollback, in a transaction of its own."""
    work, written = case.work, case.written()
    seconds = repr(work.profile.approval_expires).encode()
    shown = (written.text(), written.ignored(), case.sentences(), case.changes(), case.destroyed())
    is_other = b"t" if case.is_new else b"f"
    bound = (case.effect(), None if case.trial is None else case.trial.cells)
    replay = (work.dialect.encode(work.block.reason) or None, case.applier(), case.circumstances)
    own = InternalQuery(
        calls.REQUEST, (*shown, sample, seconds, is_other, case.losses(), *bound, *replay)
    )
    batch = [
        InternalQuery(BEGIN_AFRESH),
        InternalQuery(calls.PATIENCE),
        own,
        InternalQuery(b"COMMIT"),
    ]
    yield batch
    for each in batch:
        if each.error is not None:
            raise Refused(not_stored(case, work.dialect.decode(each.error.message)))
    row = own.row(5)
    request, _, is_new, note, _ = [work.dialect.decode(value) for value in row]
    case.note_applier(row[4] or b"")
    if row[1] == calls.APPLIED:
        raise Refused(already_used(work, request, ""))
    refusal = by_status(case, row[1] or b"", request, note)
    if is_new == "t":
        work.attempt.note_approval(request, case.headline())
    raise Refused(refusal)


def already_used(work: Work, request: str, receipt: str) -> Refusal:
    work.attempt.note_approval(request)
    earlier = f"The same change was approved as {request} and has already committed"
    earlier += f" (receipt {receipt})" if receipt else ""
    return repeats.repeat(work, earlier, {"id": receipt or None, "approval": request})


def by_status(case: Case, status: bytes, request: str, note: str) -> Refusal:
    case.work.attempt.note_approval(request)
    facts = case.detail(request, status.decode(), note)
    if status == calls.DENIED:
        told = f"Their note: {json.dumps(note, ensure_ascii=False)}. " if note else ""
        advice = f"{told}Tell the user, and do not send it again. {_NO_WAY_ROUND}"
        happened = f"A person has denied this work, as the request {request}."
        return Refusal(Rule.APPROVAL_DENIED, happened, advice, detail=facts)
    if status == calls.APPROVED:
        advice = f"The request {request} has just been approved: send the same work again."
    else:
        link = case.link(request)
        where = f" A person can decide it at <{link}>." if link else ""
        advice = (
            f"Tell the user that the request {request} is waiting.{where} Once it is approved, "
            f"{_next_step(case)}. SELECT * FROM pgguard.approval('{request}') gives its status. "
            f"{_NO_WAY_ROUND}"
        )
    rows = case.rows_by_table()
    happened = f"{_why(case)} Its rows: {rows}." if rows else _why(case)
    return Refusal(Rule.APPROVAL_REQUIRED, happened, advice, detail=facts)


def _next_step(case: Case) -> str:
    why_not = case.why_not_replayable
    if case.is_for_pgguard:
        return "pgguard runs it itself, so do not send it again"
    if not why_not:
        return "send the same work again"
    step = "run the job again, with the same data" if why_not == _LOST_DATA else _RUN_AGAIN
    return f"{step}: its statements cannot be replayed, because {why_not}"


def stale(case: Case, request: str) -> Refusal:
    case.work.attempt.note_approval(request)
    case.note_replayable(_READS_BACK)
    happened = (
        f"These are the very statements that were approved as {request}, but they hold a key that "
        "the database generated for the first attempt, and that row was never kept."
    )
    advice = f"The approval is still unused: {_RUN_AGAIN}."
    facts = case.detail(request, calls.APPROVED.decode(), "")
    return Refusal(Rule.APPROVAL_REQUIRED, happened, advice, detail=facts)


def _why(case: Case) -> str:
    reasons = "; ".join(case.reasons()) or "the same work is already waiting"
    return f"This transaction needs a person's approval, because {reasons}."


def not_stored(case: Case, cause: str) -> Refusal:
    happened = f"{_why(case)} No request could be stored, because {cause.rstrip('.')}."
    return Refusal(Rule.APPROVAL_REQUIRED, happened, f"Stop and tell the user. {_NO_WAY_ROUND}")


def forgery() -> Refusal:
    return Refusal(
        Rule.NOT_ALLOWED,
        "This transaction wrote to the ledger's requests for approval, which only pgguard may do.",
        "Send the work itself: if it needs approval, pgguard makes the request.",
    )
