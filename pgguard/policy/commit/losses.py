"""What a transaction overwrites or removes, how much of it, and whether it can be brought back."""

from typing import Final

from pgguard.evidence.model import Evidence, Loss, Precision, TableEffect
from pgguard.policy.commit.undoing import why_not_undoable
from pgguard.policy.decide.exemptions import AutocommitTables
from pgguard.policy.file.model import Profile

UNDO: Final = "undo"
RESTORE: Final = "restore"
_NO_JOURNAL: Final = "the profile has no journal"


class Item:
    """One line of the account, which requests and receipts carry."""

    def __init__(self, what: str, subject: str, cause: Loss | TableEffect) -> None:
        self.what = what  # such as "drop table public.old"
        self.subject = subject  # the data, such as "the rows of public.old"
        self.cause = cause
        self.count = -1  # if it is not known
        self.unit = "rows"
        self.is_exact = False
        self.back_by = ""  # the command that brings it back
        self.why_not = ""  # if none does; it follows "because"
        self.is_irreversible = False  # lost, and not only a framework's state or a log

    def as_json(self) -> dict[str, object]:
        return {
            "what": self.what,
            "count": self.count if self.count >= 0 else None,
            "unit": self.unit,
            "exact": self.is_exact,
            "back_by": self.back_by or None,
            "why_not": self.why_not or None,
        }


def account_of_losses(profile: Profile, evidence: Evidence) -> list[Item]:
    """Empty for work that destroys nothing, and that the journal holds or was not meant to."""
    why_not = why_not_undoable(evidence) if profile.journal else _NO_JOURNAL
    if not evidence.losses and not evidence.large_objects:
        if why_not is None or not profile.journal:
            return []
    exempt = AutocommitTables(profile)
    ignored = {table.oid for table in evidence.tables if table.is_ignored}
    items = []
    for loss in evidence.losses:
        if loss.swept:
            items.append(_sweep(loss, why_not))
        elif loss.subject:
            item = _destroyed(loss, why_not if loss.is_journaled else None, profile.journal)
            item.is_irreversible &= loss.oid not in ignored and not exempt.hold(loss.table)
            items.append(item)
    if evidence.large_objects is not None:
        items.append(_destroyed(evidence.large_objects, None, profile.journal))
    if why_not is not None and profile.journal:
        items += [
            _overwritten(table, why_not)
            for table in evidence.tables
            if _overwrites(table) and not (table.is_ignored or exempt.hold(table.name))
        ]
    return items


def _destroyed(loss: Loss, why_not_undone: str | None, journals: bool) -> Item:
    item = Item(loss.words, loss.subject, loss)
    item.count, item.is_exact = loss.count, loss.is_exact
    item.unit = "values" if loss.column else "rows"
    item.why_not = (loss.why_lost or why_not_undone or "") if journals else _NO_JOURNAL
    item.is_irreversible = bool(item.why_not)
    if not item.why_not:
        item.back_by = UNDO if loss.is_journaled else RESTORE
    return item


def _sweep(loss: Loss, why_not: str | None) -> Item:
    """If its rows are lost, each of its tables has an item that says so."""
    item = Item(loss.words, "", loss)
    if all(table.precision is not Precision.UNKNOWN for table in loss.swept):
        item.count = sum([table.updated + table.deleted for table in loss.swept])
        item.is_exact = all(table.is_exact() for table in loss.swept)
    item.back_by, item.why_not = (UNDO, "") if why_not is None else ("", why_not)
    return item


def _overwrites(table: TableEffect) -> bool:
    if table.is_new or not table.is_written:
        return False
    uncounted = table.precision is Precision.UNKNOWN
    return uncounted or table.updated - table.filled + table.deleted > 0


def _overwritten(table: TableEffect, why_not: str) -> Item:
    updated = table.updated - table.filled
    verbs = ["update"] * (updated > 0) + ["delete"] * (table.deleted > 0)
    what = f"{' and '.join(verbs) or 'change'} rows of {table.name}"
    item = Item(what, f"old values in {table.name}", table)
    if table.precision is not Precision.UNKNOWN:
        item.count, item.is_exact = updated + table.deleted, table.is_exact()
    item.why_not = why_not
    item.is_irreversible = True
    return item
