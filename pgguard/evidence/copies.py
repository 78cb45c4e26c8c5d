"""Matches what a transaction destroyed with the copies that were made ahead of its statements."""

from typing import Final

import msgspec

from pgguard.evidence.catalog import NO_COPY
from pgguard.evidence.counters import Tally
from pgguard.evidence.model import NO_ROWS, Evidence, Loss, Precision

_UNSEEN: Final = "it happens in a DO block, a function or a trigger, where pgguard can make no copy"
_CHANGED_FIRST: Final = "the transaction changed rows of the table before they were copied"
_NO_KEY: Final = "the table has no primary key by which to find its rows, which changed afterwards"


class CopiedColumn(msgspec.Struct):
    number: int
    fate: str | None


class Copy(msgspec.Struct):
    """An item of pgguard.kept_layouts(), once its table has been read."""

    relation: int
    name: str
    kind: str
    loses: str
    ancestors: list[int]
    is_watched: bool
    changed: int  # the backend's count of its updated and deleted rows
    has_key: bool
    columns: list[CopiedColumn]
    counts: dict[str, str] | None = None  # by column's number, and its rows under "0"
    why_lost: str | None = None

    def holds(self, column: int) -> bool:
        if self.loses != "columns":
            return True
        return any(each.number == column and each.fate for each in self.columns)

    def count(self, column: int) -> int:
        return -1 if self.counts is None else int(self.counts.get(str(column), self.counts["0"]))


class Step(msgspec.Struct):
    """The answer of pgguard.keep() for one statement."""

    step: int
    copies: list[Copy]


Steps = dict[int, Step]  # by the statement's number in `catalog.Hints`


def add_copies(evidence: Evidence, steps: Steps, baseline: Tally, journaled: set[int]) -> bool:
    """True if a copy is used. `journaled` are the tables whose rows moved into the journal."""
    is_used = False
    for loss in evidence.losses:
        found = [_copy_of(loss.oid, column, steps.get(number)) for number, column in loss.events]
        copies = [copy for copy in found if copy is not None]
        if not copies:
            loss.why_lost = _UNSEEN if loss.events and not steps else loss.why_lost
            continue
        is_used = True
        at = len(found) - 1 if loss.column == 0 and not loss.is_truncation else 0
        if (counted := found[at]) is not None:
            _count(loss, counted, steps[loss.events[at][0]])
        loss.is_journaled = loss.oid in journaled
        reasons = [
            copy.why_lost or ("" if loss.is_journaled else _fault(copy, evidence, baseline))
            for copy in copies
        ]
        loss.why_lost = NO_COPY if len(copies) < len(found) else next(filter(None, reasons), "")
    return is_used


def note_journaled(evidence: Evidence, truncated: set[int]) -> None:
    """The transaction ran no DDL but to truncate these, whose rows are now in the journal."""
    evidence.unrecorded = ""
    for table in evidence.tables:
        if table.oid in truncated and not table.rows:
            table.precision = Precision.EXACT  # it was empty


def _copy_of(oid: int, column: int, step: Step | None) -> Copy | None:
    copies = [] if step is None else step.copies
    return next((copy for copy in copies if copy.relation == oid and copy.holds(column)), None)


def _count(loss: Loss, copy: Copy, step: Step) -> None:
    if copy.kind != "p":
        counts = [copy.count(loss.column)]
    else:
        # A column has other numbers in the partitions, but the same place among those that go.
        lost = [each.number for each in copy.columns if each.fate]
        counts = [
            each.count(_number_like(each, lost, loss.column))
            for each in step.copies
            if each.kind == "r" and copy.relation in each.ancestors
        ]
    if all(count >= 0 for count in counts):
        loss.count, loss.is_exact = sum(counts), True


def _number_like(partition: Copy, lost: list[int], column: int) -> int:
    own = [each.number for each in partition.columns if each.fate]
    return own[lost.index(column)] if column in lost and len(own) == len(lost) else 0


def changed_before(copy: Copy, baseline: Tally) -> int:
    _, updated, deleted = baseline.get(copy.relation, NO_ROWS)
    return copy.changed - updated - deleted


def _fault(copy: Copy, evidence: Evidence, baseline: Tally) -> str:
    """Of a table that is still there, the evidence tells of such changes by itself."""
    before = changed_before(copy, baseline)
    if copy.loses != "columns":
        return _CHANGED_FIRST if before > 0 else ""
    in_all = sum([t.updated + t.deleted for t in evidence.tables if t.oid == copy.relation])
    return _NO_KEY if not copy.has_key and in_all > before else ""
