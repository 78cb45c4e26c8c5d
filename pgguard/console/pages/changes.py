"""Finding changes in the journal, and showing one."""

import re
from datetime import UTC, datetime, timedelta
from typing import Final, NamedTuple

from aiohttp import web

from pgguard.console import downloads, summaries
from pgguard.console.pages import undoing
from pgguard.console.visit import Visit
from pgguard.undo import history, log, records
from pgguard.undo.model import UndoError
from pgguard.undo.records import Change, Record, Table

PAGE: Final = 25
ROWS_A_PAGE: Final = 25
MAX_TABLES_OPEN: Final = 6
GLIMPSED_ROWS: Final = 20
FILTERS: Final = ("table", "row", "agent", "receipt", "from", "to")
_NEXT_COLUMN: Final = re.compile(r",\s*(?=[\w$]+=)")
_BAD_SEARCH: Final = ("bad_key", "bad_time", "unknown", "ambiguous", "privilege")


class RowPage(NamedTuple):
    table: Table
    number: int  # from 1
    first: int  # the number of its first row
    rows: list[Change]
    has_more: bool
    last: int  # the number of the last page, as far as the counts tell


class Listing(NamedTuple):
    entries: list[summaries.Entry]
    older: dict[str, object]  # what to add to the query for the next page, if there is one


def listing(visit: Visit) -> web.Response:
    filters = {name: visit.fields.get(name, "").strip() or None for name in FILTERS}
    found, problem = Listing([], {}), None
    try:
        found = (_row_history if filters["row"] else _recent)(visit, filters)
    except UndoError as error:
        if error.kind not in _BAD_SEARCH:
            raise
        problem = str(error)
    works = [entry.record.work for entry in found.entries]
    return visit.page(
        "changes.html",
        400 if problem else 200,
        filters=filters,
        problem=problem,
        copies={work.id: undoing.copies_of(visit, work) for work in works},
        **found._asdict(),
    )


def _recent(visit: Visit, filters: dict[str, str | None]) -> Listing:
    start, end = _times(filters)
    works = history.recent(
        visit.connection,
        role=filters["agent"],
        table=filters["table"],
        receipt=filters["receipt"],
        start=start,
        end=end,
        older_than=visit.get("before"),
        limit=PAGE + 1,
    )
    shown = records.of(visit.connection, works[:PAGE])
    glimpses = records.glimpses(visit.connection, shown, GLIMPSED_ROWS)
    return Listing(
        [summaries.of_work(each, glimpses[each.work.id]) for each in shown],
        {"before": works[PAGE - 1].id} if len(works) > PAGE else {},
    )


def _row_history(visit: Visit, filters: dict[str, str | None]) -> Listing:
    if not filters["table"]:
        raise UndoError("bad_key", "to find a row, give its table too")
    start, end = _times(filters)
    page = min(_page_number(visit), log.MAX_ENTRIES // PAGE)
    found = log.entries(
        visit.connection,
        filters["table"],
        log.parse_key(_NEXT_COLUMN.split(filters["row"] or "")),
        role=filters["agent"],
        since=start,
        until=end,
        most=log.MAX_ENTRIES if filters["receipt"] else page * PAGE + 1,
        longest=records.SHORT_VALUES,
    )
    found = [each for each in found if filters["receipt"] in (None, each.record.work.receipt_id)]
    return Listing(
        [summaries.of_row(*each) for each in found[(page - 1) * PAGE : page * PAGE]],
        {"page": page + 1} if len(found) > page * PAGE else {},
    )


def _times(filters: dict[str, str | None]) -> tuple[datetime | None, datetime | None]:
    start, end = filters["from"], filters["to"]
    try:
        return _time(start) if start else None, _time(end) + _rest_of(end) if end else None
    except (ValueError, OverflowError):
        raise UndoError("bad_time", "write a time as 2025-03-01 14:30") from None


def _time(text: str) -> datetime:
    time = datetime.fromisoformat(text.removesuffix(" UTC"))
    return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)


def _rest_of(text: str) -> timedelta:
    """The day, minute or second that ends a range counts in full."""
    clock = re.search(r"[ T]\d\d:\d\d(:\d\d)?", text)
    seconds = 86_400 if clock is None else 1 if clock[1] else 60
    return timedelta(seconds=seconds, microseconds=-1)


def _page_number(visit: Visit) -> int:
    text = visit.fields.get("page", "")
    return int(text) if re.fullmatch(r"[1-9][0-9]{0,8}", text) else 1


def one(visit: Visit) -> web.Response:
    record = _find(visit)
    if not isinstance(record, Record):
        return record
    tables = [] if record.is_pruned else list(record.tables.values())
    chosen = [table for table in tables if str(table.oid) == visit.get("table")]
    opened = chosen or tables[:MAX_TABLES_OPEN]
    number = _page_number(visit) if chosen else 1
    trial = undoing.trial_of(visit, record.work)
    return visit.page(
        "change.html",
        409 if trial.is_stopped() else 200,
        record=record,
        work=record.work,
        headline=summaries.headline_of(record),
        effects=summaries.effects(record.work),
        losses=summaries.losses(record.work),
        pages=[_row_page(visit, record, table, number) for table in opened],
        other_tables=[table for table in tables if table not in opened],
        trial=trial,
        copies=undoing.copies_of(visit, record.work),
    )


def _row_page(visit: Visit, record: Record, table: Table, number: int) -> RowPage:
    skip = (number - 1) * ROWS_A_PAGE
    rows = list(
        records.changes(
            visit.connection,
            record,
            table,
            skip=skip,
            most=ROWS_A_PAGE + 1,
            longest=records.SHORT_VALUES,
        )
    )
    has_more = len(rows) > ROWS_A_PAGE
    last = max(-(-table.rows // ROWS_A_PAGE), number + 1) if has_more else number
    return RowPage(table, number, skip + 1, rows[:ROWS_A_PAGE], has_more, last)


def download(visit: Visit) -> web.Response:
    record = _find(visit)
    if not isinstance(record, Record):
        return record
    if record.is_pruned:
        return visit.missing("Those rows are gone", "They have been pruned from the journal.")
    if visit.path.endswith(".json"):
        return downloads.as_json(visit.connection, record)
    for table in record.tables.values():
        if visit.get("table") in (str(table.oid), None if len(record.tables) == 1 else ""):
            return downloads.as_csv(visit.connection, record, table)
    return visit.missing("That table is not in this change", "Choose one on the change's page.")


def _find(visit: Visit) -> Record | web.Response:
    try:
        found = records.of(visit.connection, [history.find(visit.connection, visit.fields["id"])])
    except UndoError as error:
        if error.kind not in ("unknown", "ambiguous"):
            raise
        return visit.missing("That change cannot be shown", f"The cause: {error}.")
    return found[0] if found else visit.missing("That change is gone", "It has just been pruned.")


ROUTES: Final = [
    ("GET", "/changes", listing),
    ("GET", "/changes/{id}", one),
    ("GET", "/changes/{id}/rows.csv", download),
    ("GET", "/changes/{id}/rows.json", download),
    ("POST", "/changes/{id}", undoing.undo),
    ("POST", "/changes/{id}/restore", undoing.restore),
]
