"""A transaction's case for approval, storing it as a request, and what the agent reads."""

import json
from typing import Final

from pgguard.ledger.approvals import calls
from pgguard.ledger.approvals.effects import effects_of, headline
from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.policy.decide.wording import first_few
from pgguard.policy.file.patterns import Globs
from pgguard.session.guards.base import Refused, Rounds, Work
from pgguard.session.guards.destructive import Destructive
from pgguard.session.guards.effects import Effects
from pgguard.session.guards.objects import Objects
from pgguard.session.guards.transcript import Transcript
from pgguard.session.server.own import Own

_NO_WAY_ROUND: Final = "Do not split or reword the work to get round this."


class Case:
    """What the transaction did, and why that needs approval. Made after the other guards."""

    def __init__(self, work: Work) -> None:
        self._work = work
        self._transcript = work.peer(Transcript)
        self.written = self._transcript.written()
        self._effects = work.peer(Effects).changed()
        self._changes = {each.name: each.by_action() for each in self._effects if each.rows}
        self.rows = sum([each.rows for each in self._effects])
        self._destroyed: list[str] = []
        self.reasons: list[str] = []  # each a clause about "it"
        self.labels: list[str] = []  # the same in a few words
        self._weigh_losses()
        self._weigh_tables()
        most = work.profile.approve_above_rows
        if most and self.rows > most:
            self._add(
                f"more than {_rows(most)}",
                f"it changes {_rows(self.rows)}, and more than {most:,} need approval",
            )
        self.changes = self._json(self._changes)
        self.destroyed = self._json(self._destroyed)
        self.has_key = b"t" if work.block.active_key() else b"f"

    def _add(self, label: str, reason: str) -> None:
        self.labels.append(label)
        self.reasons.append(reason)

    def _weigh_losses(self) -> None:
        profile = self._work.profile
        if profile.destructive == "approve":
            self._destroyed = self._work.peer(Destructive).destroyed()
            if self._destroyed:
                self._add(
                    "destructive", f"it is destructive: it would {first_few(self._destroyed)}"
                )
        elif profile.approve_above_rows or profile.approve_above_rows_per_hour:
            reshapings = self._work.peer(Objects).reshapings
            self._destroyed = [f"truncate {r.was.name}" for r in reshapings if r.is_truncated]
            if self._destroyed:
                self._add("TRUNCATE", "TRUNCATE removes rows that cannot be counted")

    def _weigh_tables(self) -> None:
        if not self._work.profile.approve_tables:
            return
        changes = self._effects
        families = {str(change.oid): change.family for change in changes}
        held = {change.name for change in changes if change.rows and self._is_held(change.family)}
        for each in self._work.peer(Objects).reshapings:
            was = each.was
            names = families.get(was.oid, frozenset()) | {f"{was.schema}.{was.bare_name}"}
            if each.is_altered and self._is_held(names):
                held.add(was.name)
                self._destroyed += [loss for loss in each.losses if loss not in self._destroyed]
        if held:
            self._add(
                "a protected table", f"any change to {first_few(sorted(held))} needs approval"
            )

    def _is_held(self, names: frozenset[str]) -> bool:
        patterns = Globs([each.lower() for each in self._work.profile.approve_tables])
        return any(patterns.match(name.lower()) for name in names)

    def note_hour(self, counted: int) -> None:
        most = self._work.profile.approve_above_rows_per_hour
        self._add(
            f"more than {most:,} rows in an hour",
            f"this role has changed {_rows(counted)} without approval in the past hour, and may "
            f"change {most:,}",
        )

    def note_excess(self, request: str, how: str) -> None:
        self._add("more than was approved", f"it goes beyond what was approved as {request}: {how}")

    def headline(self) -> str:
        return headline(effects_of(self._changes), self._destroyed)

    def obstacle(self) -> str:
        """Why nobody could be shown this work."""
        if not self.written.fits():
            return "its statements and values are over 16 MB"
        if not self._transcript.is_whole:
            return (
                "the text or values of one of its writes are not at hand: over 16 MB, a "
                "fast-path call, or prepared under an earlier policy, which reconnecting cures"
            )
        return "" if self._transcript.writes else "none of its statements shows a write"

    def detail(self, request: str, status: str, note: str) -> str:
        facts = {"changes": self._changes, "destroyed": self._destroyed, "note": note or None}
        return json.dumps({"id": request, "status": status, **facts}, ensure_ascii=False)

    def sentences(self) -> bytes:
        return self._json([f"{reason[0].upper()}{reason[1:]}." for reason in self.reasons])

    def _json(self, value: object) -> bytes:
        return self._work.dialect.encode(json.dumps(value, ensure_ascii=False))


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"


def store(work: Work, case: Case, sample: bytes | None) -> Rounds:
    """After the rollback, in a transaction of its own."""
    seconds = repr(work.profile.approval_expires).encode()
    shown = (case.written.text(), case.written.ignored(), case.sentences())
    own = Own(calls.REQUEST, (*shown, case.changes, case.destroyed, sample, seconds, case.has_key))
    batch = [Own(calls.BEGIN), Own(calls.PATIENCE), own, Own(b"COMMIT")]
    yield batch
    for each in batch:
        if each.error is not None:
            raise Refused(not_stored(case, work.dialect.decode(each.error.message)))
    row = own.row(4)
    request, _, is_new, note = [work.dialect.decode(value) for value in row]
    refusal = by_status(work, case, row[1] or b"", request, note)
    if is_new == "t":
        work.attempt.note_approval(request, case.headline())
    raise Refused(refusal)


def by_status(work: Work, case: Case, status: bytes, request: str, detail: str) -> Refusal:
    """`detail` is the approver's note, or for applied work its receipt, if either is known."""
    work.attempt.note_approval(request)
    if status == calls.APPLIED:
        original = {"id": detail or None, "approval": request}
        work.attempt.note_original(original)
        return Refusal(
            Rule.ALREADY_APPLIED,
            f"This work was approved as {request}, and has already committed.",
            "It is done: do not send it again. Only if it must really happen a second time, "
            "start it with BEGIN /* pgguard key='a-new-unique-name' */.",
            detail=json.dumps(original),
        )
    facts = case.detail(request, status.decode(), detail)
    if status == calls.DENIED:
        note = f"Their note: {json.dumps(detail, ensure_ascii=False)}. " if detail else ""
        advice = f"{note}Tell the user, and do not send it again. {_NO_WAY_ROUND}"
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
    reasons = "; ".join(case.reasons) or "the same work is already waiting"
    return f"This transaction needs a person's approval, because {reasons}."


def not_stored(case: Case, cause: str) -> Refusal:
    happened = f"{_why(case)} No request could be stored, because {cause.rstrip('.')}."
    return Refusal(Rule.APPROVAL_REQUIRED, happened, f"Stop and tell the user. {_NO_WAY_ROUND}")


def no_ledger() -> Refusal:
    return Refusal(
        Rule.LEDGER_MISSING,
        "This database has no pgguard ledger that can hold approvals, which this work needs.",
        "Stop, and ask an operator to run: pgguard ledger install --dsn <this database>",
    )


def forgery() -> Refusal:
    return Refusal(
        Rule.NOT_ALLOWED,
        "This transaction wrote to the ledger's requests for approval, which only pgguard may do.",
        "Send the work itself: if it needs approval, pgguard makes the request.",
    )
