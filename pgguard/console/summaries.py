"""What tells one change from the next in a list."""

from typing import Final, NamedTuple

from pgguard.evidence.headlines import Effect, effects_of, headline
from pgguard.undo.model import Work
from pgguard.undo.records import Change, Record

MAX_TABLES: Final = 2
MAX_KEYS: Final = 3
MAX_LOSSES: Final = 20


class Touched(NamedTuple):
    """Some rows of one table."""

    table: str
    rows: list[Change]  # the first of each key
    columns: list[str]
    has_more: bool


class Entry(NamedTuple):
    record: Record
    headline: str
    touched: list[Touched]


class Loss(NamedTuple):
    what: str
    back_by: str | None  # undo or restore
    why_not: str | None


def effects(work: Work) -> list[Effect]:
    return effects_of(
        {
            t.table: {"insert": t.inserted, "update": t.updated, "delete": t.deleted}
            for t in work.tables
        }
    )


def losses(work: Work) -> list[Loss]:
    """The role can have written its receipt itself."""
    listed = work.receipt.get("losses") if isinstance(work.receipt, dict) else None
    return [
        Loss(str(each.get("what")), each.get("back_by"), each.get("why_not"))
        for each in (listed[:MAX_LOSSES] if isinstance(listed, list) else [])
        if isinstance(each, dict)
    ]


def headline_of(record: Record) -> str:
    done, destroyed = effects(record.work), [each.what for each in losses(record.work)]
    if done or destroyed:
        return headline(done, destroyed)
    return record.statements[0][0] if record.statements else "Work with no recorded rows"


def of_work(record: Record, glimpse: list[Change]) -> Entry:
    touched = []
    for table in sorted(record.tables.values(), key=lambda each: -each.rows):
        changes = [each for each in glimpse if each.table == table.name]
        if changes and table.rows:
            rows = {tuple(each.key.values()) or id(each): each for each in changes}
            columns = [name for name in table.columns if any(name in c.changed for c in changes)]
            shown = list(rows.values())[:MAX_KEYS]
            if len(rows) < len(changes):  # a row changed twice, and no pair of images tells it all
                shown = [each._replace(changed=[]) for each in shown]
            touched.append(Touched(table.name, shown, columns, table.rows > len(shown)))
    return Entry(record, headline_of(record), touched[:MAX_TABLES])


def of_row(record: Record, change: Change) -> Entry:
    touched = Touched(change.table, [change], change.changed, False)
    return Entry(record, f"{change.action.capitalize()} in {change.table}", [touched])
