"""Reads the scope that each write runs in, for the guards that compare work."""

import json
from hashlib import sha256
from typing import ClassVar

from pgguard.policy.decide import wording
from pgguard.policy.decide.rules import Coverage
from pgguard.policy.decide.scope import Scope, in_scope, scope_of, scope_query
from pgguard.policy.file.model import Profile
from pgguard.session.client.settings import MAX_CUSTOM_SETTINGS
from pgguard.session.guards.base import Guard, Refused, Rounds, Work
from pgguard.session.server.own import Own
from pgguard.sql.facts import Statement


class Reading:
    """The scope from one write on. Each is folded into the next, once it has been answered."""

    def __init__(self, own: Own, names: list[str], write: int, earlier: "Reading | None") -> None:
        self.own = own
        self.names = names
        self.write = write
        self.earlier = earlier
        self.scope: Scope = {}
        self.digest = b""  # of every change of scope up to this one; empty if there was none
        self.is_folded = False


class Scopes(Guard):
    order: ClassVar[int] = 40

    @staticmethod
    def coverage(profile: Profile) -> Coverage:
        return Coverage.NONE

    def __init__(self, work: Work) -> None:
        super().__init__(work)
        self.latest: Reading | None = None
        self._writes = 0
        self._read_after = -1  # the count of changes of settings that the latest reading follows
        self._saved: dict[int, tuple[Reading | None, int]] = {}

    def before_write(self, statement: Statement, identity: bytes) -> Rounds:
        work = self.work
        self._writes += 1
        if self._read_after == work.settings.changes:
            return
        if work.settings.overflowed and work.profile.scope_settings:
            remedy = "Reconnect, and set fewer of them."
            raise Refused(wording.too_many("custom settings", MAX_CUSTOM_SETTINGS, remedy))
        self._read_after = work.settings.changes
        if self.latest is not None and not self.latest.own.due:
            self._fold(self.latest)
        names = in_scope(work.settings.names, work.profile.scope_settings)
        sql = scope_query([f"${number + 1}" for number in range(len(names))]).encode()
        own = Own(sql, tuple([work.dialect.encode(name) for name in names]), awaited=False)
        self.latest = Reading(own, names, self._writes, self.latest)
        yield [own]

    def before_savepoint(self, depth: int) -> Rounds | None:
        self._saved[depth] = (self.latest, self._writes)
        return None

    def after_rollback_to(self, depth: int) -> Rounds | None:
        self.latest, self._writes = self._saved[depth]
        self._read_after = -1
        return None

    def digest(self) -> bytes:
        """Empty when every write ran in the default scope. Ask once all have been answered."""
        return b"" if self.latest is None else self._fold(self.latest).digest

    def scope_at(self, reading: Reading) -> Scope:
        return self._fold(reading).scope

    def _fold(self, last: Reading) -> Reading:
        unfolded: list[Reading] = []
        each: Reading | None = last
        while each is not None and not each.is_folded:
            unfolded.append(each)
            each = each.earlier
        for reading in reversed(unfolded):
            row = reading.own.row(2 + len(reading.names))
            path, role, *values = [self.work.dialect.decode(value) for value in row]
            reading.scope = scope_of(path, role, dict(zip(reading.names, values, strict=True)))
            earlier = reading.earlier
            reading.digest = b"" if earlier is None else earlier.digest
            if reading.scope != ({} if earlier is None else earlier.scope):
                change = json.dumps([reading.write, reading.scope]).encode()
                reading.digest = sha256(reading.digest + change).digest()
            reading.earlier = None
            reading.is_folded = True
        return last
