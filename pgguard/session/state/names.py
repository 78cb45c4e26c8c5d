"""What the session's prepared statements and portals hold."""

from typing import Final

from mypy_extensions import mypyc_attr

from pgguard.session.state.sources import Signature, Source
from pgguard.sql.facts import Statement

MAX_NAMES: Final = 50_000
NAME_BYTES: Final = 63  # Postgres tells names apart by no more than this


@mypyc_attr(acyclic=True)
class Prepared:
    """A prepared statement or a portal. `statement` is None for an empty query."""

    def __init__(self, statement: Statement | None, fingerprint: bytes) -> None:
        self.statement = statement
        self.fingerprint = fingerprint  # of a write's text and, for a portal, its parameters
        self.started_as = 0  # its number among its transaction's statements, once it has started
        self.finished = False
        self.rows = 0
        self.bytes_returned = 0
        self.result_format = 0
        # For guards that read work: a statement's, and a portal's.
        self._signature: Signature | None = None
        self.source: Source | None = None

    def signature(self) -> Signature:
        if self._signature is None:
            self._signature = Signature()
        return self._signature

    def keep(self, source: Source) -> None:
        self.source = source

    def identify(self, fingerprint: bytes) -> None:
        self.fingerprint = fingerprint

    def start(self, number: int) -> None:
        self.started_as = number

    def count_row(self) -> int:
        self.rows += 1
        return self.rows

    def count_bytes(self, size: int) -> int:
        self.bytes_returned += size
        return self.bytes_returned

    def stop(self, finished: bool) -> None:
        self.finished = finished

    def ask_for_format(self, result_format: int) -> None:
        self.result_format = result_format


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

    def forget(self, name: bytes) -> None:
        if name:
            self._confirmed.pop(_significant(name), None)
        else:
            self._unnamed = None

    def forget_named(self) -> None:
        if self._confirmed:
            self._confirmed.clear()

    def forget_all(self) -> None:
        self._unnamed = None
        self.forget_named()

    def withdraw(self) -> None:
        self._proposed_unnamed = None
        if self._proposed:
            self._proposed.clear()

    def any_unfinished(self) -> bool:
        return any(not each.finished for each in self._all())

    def any_unstarted(self) -> bool:
        return any(not each.started_as and not each.finished for each in self._all())

    def restart_after(self, number: int) -> None:
        """ROLLBACK TO has undone what these portals did, so what they do next is a new start."""
        for each in self._all():
            if each.started_as > number:
                each.started_as = 0

    def fingerprints(self) -> set[bytes]:
        """Of the texts that the statements were made from, or would prepare."""
        found: set[bytes] = set()
        for each in [*self._all(), *self._proposed.values(), self._proposed_unnamed]:
            if each is not None and (statement := each.statement) is not None:
                found.update([each.fingerprint, (statement.body or statement).origin])
        return found

    def _all(self) -> list[Prepared]:
        named = list(self._confirmed.values())
        return named if self._unnamed is None else [self._unnamed, *named]

    def is_full(self) -> bool:
        return len(self._confirmed) + len(self._proposed) >= MAX_NAMES


def _significant(name: bytes) -> bytes:
    return name if len(name) <= NAME_BYTES else name[:NAME_BYTES]
