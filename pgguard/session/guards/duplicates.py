"""duplicate_window: refuses work that repeats a recent commit in the same scope.

Work in the default scope has the digest that it had before there were scopes. A marker under that
digest whose receipt has no version is from that time, and counts in every scope.
"""

from hashlib import sha256
from typing import TYPE_CHECKING, ClassVar, Final

from pgguard.ledger import calls
from pgguard.policy.decide.block import is_write
from pgguard.policy.decide.refusal import Rule
from pgguard.policy.decide.rules import Coverage
from pgguard.policy.file.model import Profile
from pgguard.session.guards import markers
from pgguard.session.guards.base import SEALING, WAIT, Guard, Rounds, Work
from pgguard.session.guards.scope import Scopes
from pgguard.session.guards.writes import Writes
from pgguard.session.server.own import Own
from pgguard.sql.facts import Statement
from pgguard.wire.errors import Error

if TYPE_CHECKING:
    from hashlib import _Hash

_PROBE: Final = b' SAVEPOINT "pgguard.guard"'


class Duplicates(Guard):
    order: ClassVar[int] = 70
    needs: ClassVar[tuple[type[Guard], ...]] = (Writes, Scopes)
    compares_work: ClassVar[bool] = True

    @staticmethod
    def coverage(profile: Profile) -> Coverage:
        return Coverage.WRITES if profile.duplicate_window else Coverage.NONE

    def __init__(self, work: Work) -> None:
        super().__init__(work)
        self._hash = sha256()  # of the writes, their parameters and their COPY data
        # Writes to autocommit_tables count only beside calls, which may have written nothing.
        self._with_exempt = sha256()
        self._is_certain = False
        self._is_exempt = False  # the latest write
        self._hash_at: dict[int, tuple[_Hash, _Hash, bool]] = {}
        self._probe: Own | None = None

    def before_write(self, statement: Statement, identity: bytes) -> Rounds | None:
        self._is_exempt = self.work.rules.is_exempt(statement)
        self._is_certain = self._is_certain or (is_write(statement) and not self._is_exempt)
        self.on_data(identity)
        return None

    def on_data(self, data: bytes) -> None:
        if not self._is_exempt:
            self._hash.update(data)
        if not self._is_certain:
            self._with_exempt.update(data)

    def before_savepoint(self, depth: int) -> Rounds | None:
        self._hash_at[depth] = (self._hash.copy(), self._with_exempt.copy(), self._is_certain)
        return None

    def after_rollback_to(self, depth: int) -> Rounds | None:
        own, with_exempt, self._is_certain = self._hash_at[depth]
        self._hash, self._with_exempt = own.copy(), with_exempt.copy()
        return None

    def before_commit(self) -> Rounds:
        work = self.work
        if not work.block.has_written() and not work.rules.guards_all:
            return
        if work.peer(Writes).is_exempt():
            return
        yield WAIT
        if not work.peer(Writes).wrote():
            return
        overridden = bool(work.block.active_key())
        digest = (self._hash if self._is_certain else self._with_exempt).hexdigest().encode()
        batch: list[Own] = []
        if scope := work.peer(Scopes).digest():
            if not overridden:
                self._probe = self._claim(digest, False)
                undo = [Own(b"ROLLBACK TO" + _PROBE), Own(b"RELEASE" + _PROBE)]
                batch = [Own(_PROBE), self._probe, *undo]
            digest = sha256(digest + scope).hexdigest().encode()
        claim = self._claim(digest, overridden)
        yield [*batch, claim]
        self._judge(claim, False)
        markers.note_transaction_id(work, claim)
        if self._probe is not None:
            self._judge(self._probe, True)
        yield SEALING
        yield [markers.seal(work, None, digest)]

    def on_error(self, own: Own, error: Error) -> Rounds:
        markers.explain_error(own, error)
        if own.sql == calls.CLAIM_DUPLICATE and error.sqlstate == markers.SERIALIZATION_FAILURE:
            again = Own(own.sql, own.parameters)
            yield markers.afresh(again)
            self._judge(again, own is self._probe)

    def _claim(self, digest: bytes, overridden: bool) -> Own:
        window = repr(self.work.profile.duplicate_window).encode()
        return Own(calls.CLAIM_DUPLICATE, (digest, window, b"t" if overridden else b"f"))

    def _judge(self, claim: Own, is_probe: bool) -> None:
        marker = markers.marker_met_by(self.work, claim)
        if marker is None or (is_probe and marker.has("version")):
            return
        raise markers.refusal_over(
            self.work,
            marker,
            Rule.ALREADY_APPLIED,
            f"A transaction with exactly these writes already committed{marker.describe()}.",
            "It is done: do not send it again. Only if it must really happen a second time, "
            "start it with BEGIN /* pgguard key='a-new-unique-name' */.",
        )
