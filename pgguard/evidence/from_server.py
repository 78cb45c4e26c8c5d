"""Evidence from the server's answers: the journal's where it can tell, and else the counters'."""

from typing import Any, Final

import msgspec

from pgguard.evidence.counters import Tally, minus
from pgguard.evidence.model import NO_ROWS, Counts, Evidence, Precision, TableEffect
from pgguard.wire.frames import ProtocolError

_Table = tuple[int, str, str, int, int, int, bool]
# oid, whether it is watched, whether all its rows are there, their number and bytes, net, columns,
# whether it is ignored, and what might refuse an undo
_Recorded = tuple[int, bool, bool, int, int, tuple[int, int, int], list[str], bool, str | None]
_Probe = tuple[str | None, bool, bool, str, list[_Table]]
_DECODE_PROBE: Final = msgspec.json.Decoder(_Probe).decode
_DECODE_JOURNAL: Final = msgspec.json.Decoder(list[_Recorded]).decode
_LEDGER: Final = "pgguard."
_REQUESTS: Final = "pgguard.approval_requests"


class Account:
    """The answer of account.sql, and the journal's addition to it."""

    def __init__(self, probe: str, journal: str) -> None:
        try:
            fields: Any = _DECODE_PROBE(probe)
            recorded: Any = _DECODE_JOURNAL(journal) if journal else []
        except msgspec.DecodeError:
            raise ProtocolError("the server's account of the transaction is faulty") from None
        self.transaction_id: str = fields[0] or ""
        self.is_counted: bool = fields[1]
        self.is_read_only: bool = fields[2]
        self.catalog_counters: str = fields[3]
        self._tables: list[_Table] = fields[4]
        self._recorded: dict[int, _Recorded] = {each[0]: each for each in recorded}
        # Tables in which a row changed while recording was off.
        self.silenced = [each[0] for each in self._tables if each[6]]

    def add_recorded(self, names: dict[int, str], journal: str) -> None:
        """The journal's new answer for some tables, whose rows it has gained since."""
        recorded: Any = _DECODE_JOURNAL(journal)
        self._recorded.update({each[0]: each for each in recorded})
        self._tables += [(oid, name, "table", 0, 0, 0, False) for oid, name in names.items()]

    def tally(self) -> Tally:
        return {each[0]: (each[3], each[4], each[5]) for each in self._tables if not each[6]}

    def evidence(self, baseline: Tally, altered: list[int]) -> Evidence:
        """Of rows alone. The journal is not believed for a table that was `altered`."""
        tables: dict[int, TableEffect] = {}
        evidence = Evidence([], [])
        for oid, name, kind, inserted, updated, deleted, silenced in self._tables:
            if silenced or oid in tables:
                continue
            counts = minus((inserted, updated, deleted), baseline.get(oid, NO_ROWS))
            if name.startswith(_LEDGER):
                evidence.wrote_requests |= name == _REQUESTS and counts != NO_ROWS
                continue
            is_believed = oid not in altered and oid not in self.silenced
            table = self._effect(oid, name, kind, counts, is_believed)
            if table is not None:
                tables[oid] = table
        evidence.tables = sorted(tables.values(), key=_name_of)
        evidence.transaction_id = self.transaction_id
        evidence.is_counted = self.is_counted
        for recorded in self._recorded.values():
            evidence.journal_rows += recorded[3]
        return evidence

    def _effect(
        self, oid: int, name: str, kind: str, counts: Counts, is_believed: bool
    ) -> TableEffect | None:
        recorded = self._recorded.get(oid)
        if recorded is not None and recorded[1] and recorded[2] and is_believed:
            if not recorded[3]:
                return None
            table = TableEffect(oid, name, recorded[5], Precision.EXACT)
            table.columns = recorded[6]
            table.undo_obstacle = recorded[8] or ""
        elif kind != "table" or not self.is_counted:
            table = TableEffect(oid, name, NO_ROWS, Precision.UNKNOWN)
            table.is_foreign = kind != "table"
        elif counts == NO_ROWS:
            return None
        else:
            # A truncation sets the counters back, below their baseline.
            kept = (max(counts[0], 0), max(counts[1], 0), max(counts[2], 0))
            table = TableEffect(oid, name, kept, Precision.COUNTED)
        table.is_watched = recorded is not None and recorded[1]
        table.is_ignored = recorded is not None and recorded[7]
        return table


def _name_of(table: TableEffect) -> str:
    return table.name
