"""A transaction's case for approval, storing it as a request, and what the agent reads."""

import json
from typing import Final

from pgguard.evidence.headlines import effects_of, headline
from pgguard.evidence.model import Evidence
from pgguard.policy.commit.verdict import Verdict
from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.schema import approval_calls as calls
from pgguard.schema.calls import BEGIN_AFRESH
from pgguard.schema.stored_work import StoredWork
from pgguard.session.guards import repeats
from pgguard.session.guards.transcript import Transcript
from pgguard.session.guards.work import Refused, Work
from pgguard.session.state.internal import Exchange, InternalQuery

_NO_WAY_ROUND: Final = "Do not split or reword the work to get round this."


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
        self._transcript = transcript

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
        return headline(effects_of(self._changes()), self.verdict.destroyed)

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
    own = InternalQuery(calls.REQUEST, (*shown, sample, seconds, is_other, case.losses()))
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
    row = own.row(4)
    request, _, is_new, note = [work.dialect.decode(value) for value in row]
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
        advice = (
            f"Tell the user that the request {request} is waiting. Once it is approved, send "
            f"exactly the same statements again. SELECT * FROM pgguard.approval('{request}') "
            f"gives its status. {_NO_WAY_ROUND}"
        )
    return Refusal(Rule.APPROVAL_REQUIRED, _why(case), advice, detail=facts)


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
