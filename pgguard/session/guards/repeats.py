"""duplicate_window: finds the latest run of the same text, and has the journal compare the two."""

import json
from collections.abc import Generator
from hashlib import sha256
from typing import TYPE_CHECKING, Final

from pgguard.evidence import answers
from pgguard.evidence.model import Evidence, Precision
from pgguard.policy.commit.repeats import compounds
from pgguard.policy.decide.block import is_write
from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.schema import calls
from pgguard.session.guards import markers
from pgguard.session.guards.markers import Marker
from pgguard.session.guards.work import Refused, Work
from pgguard.session.state.internal import Exchange, InternalQuery
from pgguard.sql.facts import Statement

if TYPE_CHECKING:
    from hashlib import _Hash

_HOW_TO_REPEAT: Final = (
    "If this is a retry, do not send it again. To apply it a second time on purpose, put "
    "/* pgguard key='a-new-unique-name' */ before its first write."
)


class Digest:
    """Of a transaction's writes, their parameters and their COPY data."""

    def __init__(self, own: "_Hash", with_exempt: "_Hash") -> None:
        self._own = own
        # Writes to autocommit_tables count only beside calls, which may have written nothing.
        self._with_exempt = with_exempt
        self._is_certain = False
        self._is_exempt = False  # the latest write

    def copy(self) -> "Digest":
        copy = Digest(self._own.copy(), self._with_exempt.copy())
        copy._is_certain = self._is_certain
        return copy

    def add_write(self, statement: Statement, identity: bytes, is_exempt: bool) -> None:
        self._is_exempt = is_exempt
        self._is_certain = self._is_certain or (is_write(statement) and not is_exempt)
        self.add_data(identity)

    def add_data(self, data: bytes) -> None:
        if not self._is_exempt:
            self._own.update(data)
        if not self._is_certain:
            self._with_exempt.update(data)

    def in_scope(self, scope: bytes) -> bytes:
        digest = (self._own if self._is_certain else self._with_exempt).hexdigest().encode()
        return sha256(digest + scope).hexdigest().encode() if scope else digest


def look_up(work: Work, digest: bytes, only_if_written: bool) -> InternalQuery:
    """From here to the commit, a twin waits."""
    sql = calls.EARLIER_RUN_IF_WRITTEN if only_if_written else calls.EARLIER_RUN
    return InternalQuery(sql, (digest, repr(work.profile.duplicate_window).encode()))


def refuse_if_compounding(work: Work, evidence: Evidence, looked_up: InternalQuery) -> Exchange:
    holder, receipt = looked_up.row(2)
    if holder is None:
        return
    if holder == calls.UNSEEN:
        yield from _beside_a_twin(work, evidence, looked_up)
        return
    marker = Marker(work.dialect.decode(receipt))
    if not marker.describe_undo() and (yield from would_compound(work, evidence, holder)):
        raise Refused(_repeat_of(work, marker))


def would_compound(
    work: Work, evidence: Evidence, holder: bytes | None
) -> Generator[list[InternalQuery], None, bool]:
    """`holder` names the earlier run in the journal."""
    shares: dict[int, float] | None = None
    if holder and any(table.precision is Precision.EXACT for table in evidence.tables):
        compared = InternalQuery(calls.COMPARE_RUNS, (holder,))
        yield [compared]
        shares = (
            answers.read(work.text_of(compared), dict[int, float]) if compared.value() else None
        )
    writes = work.attempt.writes
    is_listed = 0 < work.attempt.write_count <= len(writes)
    accumulates = any(w.statement.accumulates or not w.statement.plain for w in writes)
    return compounds(evidence, shares or {}, accumulates or not is_listed)


def _beside_a_twin(work: Work, evidence: Evidence, looked_up: InternalQuery) -> Exchange:
    """One has committed since this snapshot. Had they changed the same row, this one had failed."""
    inserted = sum([table.inserted for table in evidence.tables])
    if 2 * inserted <= evidence.rows():
        return
    statements = [write.statement for write in work.attempt.writes]
    if all(each.plain and each.tables == each.targets for each in statements):
        raise Refused(_repeat_of(work, Marker("")), _name_the_twin(work, looked_up))
    yield [InternalQuery(calls.FAIL_TO_SERIALIZE)]  # the retry can see it, and compare


def _name_the_twin(work: Work, looked_up: InternalQuery) -> Exchange:
    again = InternalQuery(calls.EARLIER_RUN, looked_up.parameters)
    yield markers.afresh(again)
    if again.rows:
        raise Refused(_repeat_of(work, Marker(work.dialect.decode(again.row(2)[1]))))


def _repeat_of(work: Work, marker: Marker) -> Refusal:
    receipt = marker.receipt if isinstance(marker.receipt, dict) else {}
    return repeat(work, f"The same change committed{marker.describe()}", receipt)


def repeat(work: Work, earlier: str, original: dict[str, object]) -> Refusal:
    """Only a key could make it certain that this is a retry."""
    work.attempt.note_original(original)
    happened = f"{earlier}, and this transaction would apply it again."
    detail = json.dumps({**original, "certain": False}, ensure_ascii=False)
    return Refusal(Rule.ALREADY_APPLIED, happened, _HOW_TO_REPEAT, detail=detail)
