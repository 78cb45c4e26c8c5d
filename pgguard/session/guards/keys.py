"""Exactly once: claims a key's marker in the client's own transaction."""

from hashlib import sha256
from typing import ClassVar

from pgguard.ledger import calls
from pgguard.policy.decide import wording
from pgguard.policy.decide.refusal import Rule
from pgguard.policy.decide.rules import Coverage
from pgguard.policy.file.model import Profile
from pgguard.session.guards import markers
from pgguard.session.guards.base import SEALING, WAIT, Guard, Refused, Rounds, Work
from pgguard.session.guards.writes import Writes
from pgguard.session.server.own import Own
from pgguard.sql.facts import Statement
from pgguard.wire.errors import Error


class Keys(Guard):
    order: ClassVar[int] = 80
    needs: ClassVar[tuple[type[Guard], ...]] = (Writes,)

    @staticmethod
    def coverage(profile: Profile) -> Coverage:
        return Coverage.WRITES if profile.require_key else Coverage.ON_DEMAND

    def __init__(self, work: Work) -> None:
        super().__init__(work)
        self._first_write = b""
        self._claimed = False
        self._latest_claim: Own | None = None
        self._claimed_at: dict[int, bool] = {}

    def before_write(self, statement: Statement, identity: bytes) -> Rounds | None:
        self._first_write = self._first_write or identity
        key = statement.key or self.work.block.active_key()
        # Under READ ONLY, Postgres is left to reject the write. Else the commit claims the key.
        if self._claimed or not key or self.work.block.began_read_only():
            return None
        return self._claim(key, statement.digest or self.work.block.digest)

    def before_savepoint(self, depth: int) -> Rounds | None:
        self._claimed_at[depth] = self._claimed
        return None

    def after_rollback_to(self, depth: int) -> Rounds | None:
        self._claimed = self._claimed_at.get(depth, False)
        return None

    def before_commit(self) -> Rounds:
        work = self.work
        key = work.block.active_key()
        if not key and (not work.rules.require_key or work.peer(Writes).is_exempt()):
            return
        yield WAIT
        if not work.peer(Writes).wrote():
            return
        if not key:
            raise Refused(wording.key_required())
        if not self._claimed:
            yield from self._claim(key, work.block.digest)
        yield SEALING
        self._note_transaction_id()
        yield [markers.seal(work, work.dialect.encode(key), None)]

    def on_end(self) -> None:
        self._note_transaction_id()

    def on_error(self, own: Own, error: Error) -> Rounds:
        markers.explain_error(own, error)
        if own.sql != calls.CLAIM_OR_STOP:
            return
        if error.sqlstate == markers.SERIALIZATION_FAILURE:
            own = Own(calls.CLAIM, own.parameters)
            yield markers.afresh(own)
        marker = markers.marker_met_by(self.work, own)
        if marker is not None:
            raise self._refusal(marker)

    def _claim(self, key: str, digest: str) -> Rounds:
        identity = sha256(digest.encode()).digest() if digest else self._first_write
        self._claimed = True
        self.work.attempt.note_key(key)
        parameters = (self.work.dialect.encode(key), identity.hex().encode())
        self._latest_claim = Own(calls.CLAIM_OR_STOP, parameters, awaited=False)
        yield [self._latest_claim]

    def _note_transaction_id(self) -> None:
        if self._latest_claim is not None and not self._latest_claim.failed:
            markers.note_transaction_id(self.work, self._latest_claim)

    def _refusal(self, marker: markers.Marker) -> Refused:
        key = self.work.attempt.key
        if marker.is_other_work:
            rule = Rule.KEY_REUSED
            happened = f"The key '{key}' belongs to different work, which committed"
            advice = (
                "If this is new work, send it under a new key. If it is a retry, it is done: stop."
            )
        else:
            rule = Rule.ALREADY_APPLIED
            happened = f"The work under the key '{key}' already committed"
            advice = "It is done: do not send it again."
        return markers.refusal_over(
            self.work, marker, rule, f"{happened}{marker.describe()}.", advice
        )
