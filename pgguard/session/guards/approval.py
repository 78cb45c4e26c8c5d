"""Asks the ledger where work stands with the approvers, and holds it or lets it commit once."""

import json
from collections.abc import Generator
from typing import Final

from pgguard.policy.commit.verdict import Verdict, rows_towards_approval
from pgguard.policy.decide import wording
from pgguard.policy.file.patterns import as_like
from pgguard.schema import approval_calls as calls
from pgguard.schema.calls import BEGIN_AFRESH, SAMPLE
from pgguard.session.guards import applying, ledger, repeats, requesting
from pgguard.session.guards.requesting import Case, Trial
from pgguard.session.guards.work import Refused, Work
from pgguard.session.state.internal import Exchange, InternalQuery

# Binding takes two or three times as long as the writes, and must end within a statement's timeout.
MAX_BOUND_ROWS: Final = 250_000


class Standing:
    """The ledger's answer. `detail` is as `approval_calls` says for each."""

    def __init__(self, answer: bytes, request: str = "", detail: str = "") -> None:
        self.answer = answer
        self.request = request
        self.detail = detail

    def is_free(self) -> bool:
        return self.answer in (calls.FREE, calls.FREE_THEN_SETTLE)


def ask(case: Case, has_requests: bool) -> Generator[list[InternalQuery], None, Standing]:
    """An approval that fits is used up, and free rows are counted towards the hour."""
    work, evidence, verdict = case.work, case.evidence, case.verdict
    if evidence.wrote_requests:
        raise Refused(requesting.forgery())
    # A framework's own state would use up the hour, and nobody could send it again.
    hourly = None if work.is_framework_state(evidence) else work.profile.approve_above_rows_per_hour
    rows = rows_towards_approval(work.profile, evidence) if hourly else 0
    if not ledger.is_current(work):
        if verdict.reasons or rows:
            raise Refused(ledger.missing(work))
        return Standing(calls.FREE)
    if not (evidence.changed() or verdict.reasons):
        return Standing(calls.FREE)
    if not has_requests and (verdict.reasons or not rows):
        return Standing(calls.WANTED if verdict.reasons else calls.FREE)
    asked = _ask(case, has_requests, hourly, rows)
    yield [asked]
    if asked.value() == calls.HOURLY:
        _note_hour(verdict, int(_standing(work, asked).detail), hourly or 0)
        if has_requests:  # now that it needs approval, one for other values may cover it
            asked = _ask(case, has_requests, hourly, rows)
            yield [asked]
    if asked.value() == calls.APPLIED:
        holder = asked.row(4)[3]
        if holder != calls.UNDONE:
            used = _standing(work, asked)
            if (yield from repeats.would_compound(work, evidence, holder)):
                raise Refused(requesting.already_used(work, used.request, used.detail))
            if verdict.reasons:  # with keys of its own making, a retry looks like new work
                reason = f"the same statements have already committed, as {used.request}"
                verdict.ask("committed before", reason)
        case.note_spent()
        return (yield from ask(case, has_requests))
    standing = _standing(work, asked)
    if standing.answer == calls.EXCEEDED or standing.answer == calls.SIMILAR:
        is_same_job = standing.answer == calls.EXCEEDED
        case.note_unused(standing.request, json.loads(standing.detail), is_same_job)
    elif standing.answer == calls.PENDING:
        case.note_replayable(standing.detail)
    elif standing.answer == calls.STALE:
        raise Refused(requesting.stale(case, standing.request))
    elif standing.answer == calls.DENIED:
        raise Refused(requesting.by_status(case, calls.DENIED, standing.request, standing.detail))
    return standing


def _ask(case: Case, has_requests: bool, hourly: int | None, rows: int) -> InternalQuery:
    digest = case.written().digest() if has_requests else None
    limit = b"%d" % hourly if hourly and rows else None
    wanted = b"t" if case.verdict.reasons else b"f"
    effect = (case.changes(), case.destroyed()) if has_requests else (None, None)
    receipt = case.work.attempt.id.encode()
    facts = (digest, *effect, wanted, limit, b"%d" % rows, b"t" if case.is_new else b"f", receipt)
    if not has_requests:
        return InternalQuery(calls.ASK, (*facts, None, None))
    text = case.written().text() if case.verdict.reasons and not case.obstacle() else None
    return InternalQuery(calls.ASK, (*facts, _recorded(case), text))


def _standing(work: Work, asked: InternalQuery) -> Standing:
    request, detail = [work.dialect.decode(value) for value in asked.row(3)[1:]]
    return Standing(asked.value(), request, detail)


def _note_hour(verdict: Verdict, counted: int, most: int) -> None:
    verdict.ask(
        f"more than {most:,} rows in an hour",
        f"this role has changed {wording.rows(counted)} without approval in the past hour, and may "
        f"change {most:,}",
    )


def act_on(case: Case, standing: Standing) -> Exchange:
    """Returns only if the work may commit."""
    work = case.work
    if work.block.applies:
        yield from applying.require_named_approval(work, standing.answer, standing.request)
    if standing.answer == calls.APPROVED:
        work.attempt.note_approval(standing.request)
    elif standing.answer == calls.FREE_THEN_SETTLE:
        statements = (BEGIN_AFRESH, calls.PATIENCE, calls.NOT_DURABLY, calls.SETTLE, b"COMMIT")
        work.memory.run_after_commit([InternalQuery(sql) for sql in statements])
    elif standing.answer == calls.PENDING:
        applier = InternalQuery(calls.APPLIER, (standing.request.encode(),))
        yield [applier]
        case.note_applier(applier.value())
        raise Refused(requesting.by_status(case, calls.PENDING, standing.request, ""))
    elif standing.answer != calls.FREE:
        yield from _hold(case)


def _hold(case: Case) -> Exchange:
    if obstacle := case.obstacle():
        raise Refused(requesting.not_stored(case, obstacle))
    recorded, relations = _recorded(case), _to_bind(case)
    ignores = json.dumps([as_like(each) for each in case.work.profile.approval_ignores]).encode()
    bound = InternalQuery(
        calls.BIND, (_oids(relations), case.written().text(), ignores, case.writes_before_read())
    )
    sampled = InternalQuery(SAMPLE, (recorded,))
    session = applying.ask_circumstances()
    yield [bound, session] if recorded == b"{}" else [bound, sampled, session]
    binding, cells, reads_back = bound.row(3)
    case.note_trial(Trial(relations, binding or b"{}", cells, reads_back == b"t"))
    case.note_session(session)
    storing = requesting.store(case, sampled.value() or None)
    raise Refused(requesting.not_stored(case, "the ledger did not answer"), storing)


def _recorded(case: Case) -> bytes:
    return _oids([table.oid for table in case.evidence.tables if table.is_exact()])


def _to_bind(case: Case) -> list[int]:
    """The smallest tables first, as many as there is room for."""
    oids: list[int] = []
    room = MAX_BOUND_ROWS
    for rows, oid in sorted([(t.rows, t.oid) for t in case.evidence.tables if t.is_exact()]):
        room -= rows
        if room >= 0:
            oids.append(oid)
    return oids


def _oids(oids: list[int]) -> bytes:
    return b"{%b}" % b",".join([b"%d" % oid for oid in oids])
