"""What the session's prepared statements and portals hold."""

from typing import Final

from mypy_extensions import mypyc_attr

from pgguard.sql.facts import Statement

MAX_NAMES: Final = 50_000
NAME_BYTES: Final = 63  # Postgres tells names apart by no more than this


@mypyc_attr(acyclic=True)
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
        self._confirmed: dict[bytes, Prepared] = {}
        self._proposed: dict[bytes, Prepared] = {}
        # The unnamed one changes with nearly every request, and is spared the dictionaries.
        self._unnamed: Prepared | None = None
        self._proposed_unnamed: Prepared | None = None

    def get(self, name: bytes) -> Prepared | None:
        if not len(name):
            return self._unnamed if self._proposed_unnamed is None else self._proposed_unnamed
        name = _significant(name)
        proposed = self._proposed.get(name) if self._proposed else None
        return self._confirmed.get(name) if proposed is None else proposed

    def propose(self, name: bytes, prepared: Prepared) -> None:
        if not len(name):
            self._proposed_unnamed = prepared
        elif not self.is_full():
            self._proposed[_significant(name)] = prepared

    def confirm(self, name: bytes, prepared: Prepared) -> None:
        if not len(name):
            self._unnamed = prepared
            if self._proposed_unnamed is prepared:
                self._proposed_unnamed = None
            return
        name = _significant(name)
        self._confirmed[name] = prepared
        if self._proposed.get(name) is prepared:
            del self._proposed[name]

    def remove(self, name: bytes) -> None:
        if name:
            self._confirmed.pop(_significant(name), None)
        else:
            self._unnamed = None

    def remove_named(self) -> None:
        if self._confirmed:
            self._confirmed.clear()

    def remove_all(self) -> None:
        self._unnamed = None
        self.remove_named()

    def withdraw(self) -> None:
        self._proposed_unnamed = None
        if self._proposed:
            self._proposed.clear()

    def any_unfinished(self) -> bool:
        held = [self._unnamed, *self._confirmed.values()]
        return any(each is not None and not each.finished for each in held)

    def is_full(self) -> bool:
        return len(self._confirmed) + len(self._proposed) >= MAX_NAMES


def _significant(name: bytes) -> bytes:
    return name if len(name) <= NAME_BYTES else name[:NAME_BYTES]
