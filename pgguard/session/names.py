"""What the session's prepared statements and portals hold."""

from typing import Final

from pgguard.sql.facts import Statement

MAX_NAMES: Final = 50_000
NAME_BYTES: Final = 63  # Postgres tells names apart by no more than this


class Prepared:
    """A prepared statement or a portal. `statement` is None for an empty query."""

    def __init__(self, statement: Statement | None, fingerprint: bytes) -> None:
        self.statement = statement
        self.fingerprint = fingerprint  # of a write's text and, for a portal, its parameters
        self.started = False
        self.finished = False
        self.rows = 0
        self.result_format = 0


class Names:
    """A definition holds for the rest of its request at once, and beyond it once confirmed.

    So a Parse that fails or is skipped never changes what a later Execute is judged by.
    """

    def __init__(self) -> None:
        self.confirmed: dict[bytes, Prepared] = {}
        self._proposed: dict[bytes, Prepared] = {}

    def get(self, name: bytes) -> Prepared | None:
        name = _significant(name)
        proposed = self._proposed.get(name)
        return self.confirmed.get(name) if proposed is None else proposed

    def propose(self, name: bytes, prepared: Prepared) -> None:
        self._proposed[_significant(name)] = prepared

    def confirm(self, name: bytes, prepared: Prepared) -> None:
        name = _significant(name)
        self.confirmed[name] = prepared
        if self._proposed.get(name) is prepared:
            del self._proposed[name]

    def remove(self, name: bytes) -> None:
        self.confirmed.pop(_significant(name), None)

    def remove_named(self) -> None:
        self.confirmed = {name: held for name, held in self.confirmed.items() if not name}

    def withdraw(self) -> None:
        if self._proposed:
            self._proposed.clear()

    def is_full(self) -> bool:
        return len(self.confirmed) + len(self._proposed) >= MAX_NAMES


def _significant(name: bytes) -> bytes:
    return name if len(name) <= NAME_BYTES else name[:NAME_BYTES]
