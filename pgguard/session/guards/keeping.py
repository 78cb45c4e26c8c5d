"""Has the ledger copy what a DROP, TRUNCATE or change of type is about to destroy.

One call goes ahead of such a statement and one behind it, and neither is waited for. Without the
journal, a single call only counts the rows, for whoever is asked to approve.
"""

import json
from collections.abc import Generator
from dataclasses import asdict
from typing import Final

from pgguard.evidence import answers
from pgguard.evidence.catalog import Catalog
from pgguard.evidence.copies import Copy, Step, Steps, add_copies, changed_before, note_journaled
from pgguard.evidence.counters import Tally
from pgguard.evidence.from_server import Account
from pgguard.evidence.model import Evidence
from pgguard.policy.decide import wording
from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.schema import calls
from pgguard.session.guards import ledger
from pgguard.session.guards.work import Refused, Work
from pgguard.session.state.internal import Exchange, InternalQuery
from pgguard.sql.facts import Statement

MAX_STEPS: Final = 10_000
_ONLY_OURS: Final = Refusal(
    Rule.NOT_ALLOWED,
    "Only pgguard itself calls pgguard.keep().",
    "Send the DROP, TRUNCATE or ALTER TABLE alone: pgguard copies the data ahead of it.",
)

Calls = tuple[list[InternalQuery], list[InternalQuery]]  # ahead of a statement, and behind it


class Keeping:
    """Never changed, so that a savepoint can keep one. Each links to the one before."""

    def __init__(self, earlier: "Keeping | None", number: int, around: Calls) -> None:
        self.earlier = earlier
        self.number = number  # the statement's, in `catalog.Hints`
        self.ahead, self.behind = around
        self.count: int = 1 if earlier is None else earlier.count + 1


def before_statement(
    work: Work, statement: Statement, number: int, earlier: Keeping | None
) -> Keeping | None:
    """Gives `earlier` itself if there is nothing to keep."""
    if any(str(function) == "pgguard.keep" for function in statement.functions):
        raise Refused(_ONLY_OURS)
    doom, rules = statement.doom, work.rules
    if doom is None or statement.temporary is not None or not ledger.is_current(work):
        return earlier
    if earlier is not None and earlier.count >= MAX_STEPS:
        remedy = "Send fewer in one transaction."
        raise Refused(wording.too_many("statements that drop or truncate", MAX_STEPS, remedy))
    room = {"room": int(work.profile.keep_destroyed)}
    if rules.journals:
        around = [_call(work, b"before", asdict(doom) | room)], [_call(work, b"after", room)]
        return Keeping(earlier, number, around)
    if rules.asks:
        return Keeping(earlier, number, ([_call(work, b"count", asdict(doom))], []))
    return earlier


def _call(work: Work, action: bytes, request: object, awaited: bool = False) -> InternalQuery:
    text = work.dialect.encode(json.dumps(request, ensure_ascii=False))
    return InternalQuery(calls.KEEP, (action, text), awaited)


class Kept:
    """The copies of a transaction that is about to commit."""

    def __init__(self, work: Work, latest: Keeping, baseline: Tally) -> None:
        self._work = work
        self._baseline = baseline
        self._steps: Steps = {}
        self._truncated: set[int] = set()  # where the journal now holds all that was there
        each: Keeping | None = latest
        while each is not None:
            answered = [work.text_of(own) for own in each.ahead + each.behind]
            found = [answers.read(text, Step) for text in answered if text]
            if found and (len(found) < len(answered) or found[0].step != found[-1].step):
                raise Refused(wording.unverifiable("a function meddled with pgguard's copies"))
            if found:
                self._steps[each.number] = found[-1]
            each = each.earlier

    def journal_truncations(
        self, account: Account, catalog: Catalog
    ) -> Generator[list[InternalQuery], None, list[int]]:
        """If `pgguard undo` can then take back the whole work. Gives the tables still altered."""
        copies = [copy for step in self._steps.values() for copy in step.copies]
        oids = {copy.relation for copy in copies}
        if not (self._work.rules.journals and copies and catalog.has_only_truncated(oids)):
            return catalog.altered()
        others = [t for t in account.evidence(self._baseline, []).tables if t.oid not in oids]
        if any(t.is_written and not (t.is_exact() or t.is_ignored) for t in others):
            return catalog.altered()
        if not all(self._fits_journal(copy) for copy in copies):
            return catalog.altered()
        moved = self._seal(b"journaled", True)
        yield [moved]
        watched = {copy.relation: copy.name for copy in copies if copy.is_watched}
        account.add_recorded(watched, self._work.text_of(moved))
        self._truncated = oids
        return []

    def _fits_journal(self, copy: Copy) -> bool:
        if copy.kind == "p" or (copy.is_watched and copy.why_lost is None):
            return True
        return copy.count(0) == 0 and changed_before(copy, self._baseline) <= 0

    def add_to(self, evidence: Evidence) -> Exchange:
        """Copies that stand for no loss, such as that of an index, are dropped again."""
        is_used = add_copies(evidence, self._steps, self._baseline, self._truncated)
        if self._truncated:
            note_journaled(evidence, self._truncated)
        elif self._steps and self._work.rules.journals:
            yield [self._seal(b"sealed", is_used)]

    def _seal(self, state: bytes, is_used: bool) -> InternalQuery:
        steps = [each.step for each in self._steps.values()] if is_used else []
        return _call(self._work, state, {"steps": steps}, True)
