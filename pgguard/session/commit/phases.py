"""A commit in its four phases: gather, judge, claim and seal. A preview stops after the third."""

from collections.abc import Generator
from typing import Final

import msgspec

from pgguard.evidence.model import Evidence
from pgguard.policy.commit.verdict import Verdict, judge
from pgguard.policy.decide import wording
from pgguard.schema import calls
from pgguard.session.commit.gathering import Gathered, gather
from pgguard.session.guards import (
    applying,
    approval,
    conserves,
    journal,
    keys,
    ledger,
    modes,
    repeats,
    reshaping,
)
from pgguard.session.guards.approval import Standing
from pgguard.session.guards.checks import Checks
from pgguard.session.guards.guard_set import GuardSet
from pgguard.session.guards.requesting import Case
from pgguard.session.guards.work import Refused
from pgguard.session.state.internal import Exchange, InternalQuery
from pgguard.wire.errors import Error

_ENCODE: Final = msgspec.json.Encoder().encode


class Commit:
    def __init__(self, guards: GuardSet) -> None:
        self._guards = guards
        self._work = guards.work
        self._checks: Checks | None = None
        self._digest: bytes | None = None  # once the work is one that a later run could repeat
        self.gathered = Gathered(Evidence([], []))
        self.verdict = Verdict()

    def run(self) -> Exchange:
        """Ends only if a COMMIT may be sent, right behind its last statement."""
        yield from self.gather(False)
        yield from self.judge(True)
        claimed = yield from self.claim()
        if claimed is not None:
            yield from approval.act_on(claimed[0], claimed[1])
        yield from self.seal()

    def gather(self, in_detail: bool) -> Exchange:
        self.gathered = yield from gather(self._guards, in_detail)

    def judge(self, commit_follows: bool) -> Exchange:
        """By the rules that no approval lifts."""
        work, evidence = self._work, self.gathered.evidence
        if work.rules.guards_all:
            self.verdict = judge(work.profile, evidence)
            if self.verdict.losses:
                work.attempt.note_losses([item.as_json() for item in self.verdict.losses])
            if self.verdict.refusals:
                raise Refused(self.verdict.refusals[0].refusal)
        if self._guards.first_values is not None:
            self._checks = Checks(work, self._guards.first_values)
            yield from conserves.judge(work, evidence)
            yield from self._checks.judge(evidence, commit_follows)

    def claim(self) -> Generator[list[InternalQuery], None, tuple[Case, Standing] | None]:
        """Takes what only one transaction can have: a key, a text's turn, an approval."""
        work, guards, evidence = self._work, self._guards, self.gathered.evidence
        key = work.block.active_key()
        if guards.digest is not None and guards.scopes is not None:
            if evidence.changed() and not work.is_framework_state(evidence):
                self._digest = guards.digest.in_scope(guards.scopes.digest(work))
                if not key:
                    yield from self._refuse_repeat(self._digest)
        if work.wrote() and guards.key_claim is None:
            if key:
                yield [guards.claim_key(key, work.block.digest)]
            elif work.rules.require_key and not work.is_exempt():
                if not applying.only_tends_requests(work):
                    raise Refused(wording.key_required())
        if guards.transcript is None:
            return None
        case = Case(work, guards.transcript, evidence, self.verdict)
        return case, (yield from approval.ask(case, self.gathered.has_requests))

    def _refuse_repeat(self, digest: bytes) -> Exchange:
        earlier = self.gathered.earlier_run
        if earlier is None or not earlier.rows:
            earlier = repeats.look_up(self._work, digest, False)
            yield [earlier]
        yield from repeats.refuse_if_compounding(self._work, self.gathered.evidence, earlier)

    def seal(self) -> Exchange:
        """Stores the receipt, and fails unless the transaction still holds its key."""
        work, evidence = self._work, self.gathered.evidence
        if self.gathered.follow_ddl is not None:
            yield [self.gathered.follow_ddl]
        key = work.block.active_key() if work.wrote() else ""
        is_recorded = work.rules.journals and bool(evidence.tables or evidence.unrecorded)
        if not (key or self._digest or is_recorded):
            return
        if is_recorded and self.gathered.is_read_only:
            raise Refused(journal.unrecorded("turned read-only after a write"))
        self._guards.note_transaction_id()
        encode = work.dialect.encode
        receipt: bytes = _ENCODE(work.attempt.receipt_once_committed(work.clock.now))
        if work.dialect.codec != "utf-8":
            receipt = encode(receipt.decode())
        tables = journal.counts_by_oid(evidence) if is_recorded else None
        rows = b"%d" % evidence.journal_rows
        writes = journal.statements_of(work) if is_recorded else None
        parameters = (encode(key) or None, self._digest, receipt, tables, rows, writes)
        yield [InternalQuery(calls.SEAL, parameters, awaited=False)]

    def explain_error(self, own: InternalQuery, error: Error) -> None:
        if self._checks is not None:
            self._checks.explain_error(own, error)

    def end(self) -> None:
        if self._checks is not None:
            self._checks.take_back_passes()


def explain_error(
    guards: GuardSet, commit: Commit | None, own: InternalQuery, error: Error
) -> Exchange:
    """A guard's statement has failed, and the transaction is rolled back.

    Unless this raises `Refused`, the client gets the error.
    """
    work = guards.work
    modes.explain_error(work, own, error)
    ledger.explain_error(work, own, error)
    reshaping.explain_error(own, error)
    if guards.first_values is not None:
        guards.first_values.explain_error(own, error)
    if commit is not None:
        commit.explain_error(own, error)
    yield from keys.explain_error(work, own, error)
