"""Reads the scope that each write runs in, for the guards that compare work."""

import json
from functools import lru_cache
from hashlib import sha256

from pgguard.policy.decide import wording
from pgguard.policy.decide.scope import Scope, in_scope, scope_of, scope_query
from pgguard.session.guards.work import Refused, Work
from pgguard.session.state.dialect import ClientDialect
from pgguard.session.state.internal import InternalQuery
from pgguard.session.state.settings import MAX_CUSTOM_SETTINGS


class Reading:
    """The scope from one write on. Each is folded into the next, once it has been answered."""

    def __init__(
        self, own: InternalQuery, names: list[str], write: int, earlier: "Reading | None"
    ) -> None:
        self.own = own
        self.names = names
        self.write = write
        self.earlier = earlier
        self.scope: Scope = {}
        self.digest = b""  # of every change of scope up to this one; empty if there was none
        self.is_folded = False

    def fold(self, dialect: ClientDialect) -> "Reading":
        unfolded: list[Reading] = []
        each: Reading | None = self
        while each is not None and not each.is_folded:
            unfolded.append(each)
            each = each.earlier
        for reading in reversed(unfolded):
            row = reading.own.row(2 + len(reading.names))
            path, role, *values = [dialect.decode(value) for value in row]
            reading.scope = _scope(path, role, tuple(zip(reading.names, values, strict=True)))
            earlier = reading.earlier
            reading.digest = b"" if earlier is None else earlier.digest
            if reading.scope != ({} if earlier is None else earlier.scope):
                change = json.dumps([reading.write, reading.scope]).encode()
                reading.digest = sha256(reading.digest + change).digest()
            reading.earlier = None
            reading.is_folded = True
        return self


class Scopes:
    def __init__(self) -> None:
        self.latest: Reading | None = None
        self._writes = 0
        self._read_after = -1  # the count of changes of settings that the latest reading follows

    def copy(self) -> "Scopes":
        copy = Scopes()
        copy.latest, copy._writes = self.latest, self._writes
        return copy

    def before_write(self, work: Work) -> list[InternalQuery]:
        self._writes += 1
        if self._read_after == work.settings.changes:
            return []
        if work.settings.overflowed and work.profile.scope_settings:
            remedy = "Reconnect, and set fewer of them."
            raise Refused(wording.too_many("custom settings", MAX_CUSTOM_SETTINGS, remedy))
        self._read_after = work.settings.changes
        if self.latest is not None and self.is_known():
            self.latest.fold(work.dialect)
        names = in_scope(work.settings.names, work.profile.scope_settings)
        own = InternalQuery(
            _query(len(names)), tuple([work.dialect.encode(each) for each in names]), False
        )
        self.latest = Reading(own, names, self._writes, self.latest)
        return [own]

    def is_known(self) -> bool:
        return self.latest is None or not self.latest.own.due

    def digest(self, work: Work) -> bytes:
        """Empty when every write ran in the default scope. Ask once that is known."""
        return b"" if self.latest is None else self.latest.fold(work.dialect).digest


@lru_cache(maxsize=64)
def _query(settings: int) -> bytes:
    return scope_query([f"${number + 1}" for number in range(settings)]).encode()


@lru_cache(maxsize=256)
def _scope(path: str, role: str, settings: tuple[tuple[str, str], ...]) -> Scope:
    return scope_of(path, role, dict(settings))
