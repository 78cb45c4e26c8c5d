"""What pgguard has set up in, and learnt about, the server's current transaction."""

from hashlib import sha256

from pgguard.ledger.survey import Baseline, Change, Row


class Evidence:
    def __init__(self) -> None:
        self.modes_pinned = False
        self.surveyed = False
        self.baseline: Baseline | None = None
        self.carried: dict[bytes, Change] = {}  # the changes made before that baseline
        self.changes: dict[bytes, Change] = {}  # all of them, as of the latest survey
        self.first_values: dict[str, list[Row]] | None = None  # by check
        self.first_write = b""
        self.claimed = False
        # A running digest of the writes, their parameters and their COPY data.
        self.work = sha256()

    def add_write(self, fingerprint: bytes) -> None:
        self.first_write = self.first_write or fingerprint
        self.work.update(fingerprint)

    def add_copy_data(self, data: bytes) -> None:
        self.work.update(data)


class Savepoint:
    """One of the client's savepoints, with what ROLLBACK TO must put back."""

    def __init__(
        self, name: str, request: int, write_count: int, tagged_rows: int, evidence: Evidence | None
    ) -> None:
        self.name = name
        self.request = request
        self.write_count = write_count
        self.tagged_rows = tagged_rows
        self._claimed = evidence is not None and evidence.claimed
        self._work = None if evidence is None else evidence.work.copy()
        self._changes = {} if evidence is None else evidence.changes

    def restore(self, evidence: Evidence) -> None:
        evidence.claimed = self._claimed
        evidence.work = sha256() if self._work is None else self._work.copy()
        # The server's counts still include the undone work, so counting starts afresh.
        evidence.baseline = None
        evidence.carried = evidence.changes = self._changes
