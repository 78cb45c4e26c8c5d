"""All the rows of a change, as a file. They wait in a temporary one, and not in memory."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from tempfile import TemporaryFile
from typing import IO, Final

import msgspec
from aiohttp import web

from pgguard.undo import records
from pgguard.undo.model import Connection
from pgguard.undo.records import Change, Record, Table

# What a spreadsheet leaves alone: a short whole number, or words that are no date or truth value.
_HARMLESS: Final = re.compile(
    r"(0|[1-9][0-9]{0,10})\Z|(?!(true|false)\s*\Z|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
    r"[a-z]*\W*[0-9])[^\W\d]",
    re.IGNORECASE,
)


def cell(value: str | None) -> str:
    """An apostrophe keeps 007 and =1+1 text. NULL is an empty cell, and '' is one apostrophe."""
    if value is None:
        return ""
    return value if _HARMLESS.match(value) else f"'{value}"


def as_csv(connection: Connection, record: Record, table: Table) -> web.Response:
    columns = [name for name in table.columns if name not in table.hidden]
    with _file() as file, closing(records.changes(connection, record, table)) as changes:
        text = io.TextIOWrapper(file, "utf-8-sig", newline="")
        writer = csv.writer(text, quoting=csv.QUOTE_ALL)
        names = [f"{name} {side}" for name in columns for side in ("before", "after")]
        writer.writerow(["action", "changed", *map(cell, names)])
        writer.writerows(_line(change, columns) for change in changes)
        text.detach()
    return _attachment(file, "text/csv", f"{record.work.receipt_id}-{table.name}.csv")


def _line(change: Change, columns: list[str]) -> list[str]:
    images = change.before or {}, change.after or {}
    values = [image.get(name) for name in columns for image in images]
    return [change.action, *map(cell, [", ".join(change.changed) or None, *values])]


def as_json(connection: Connection, record: Record) -> web.Response:
    with _file() as file:
        file.write(b"[")
        separator = b"\n"
        for table in record.tables.values():
            with closing(records.changes(connection, record, table)) as changes:
                for change in changes:
                    entry = {"action": change.action, **change._asdict()}
                    file.write(separator + msgspec.json.encode(entry))
                    separator = b",\n"
        file.write(b"\n]\n")
    return _attachment(file, "application/json", f"{record.work.receipt_id}.json")


@contextmanager
def _file() -> Iterator[IO[bytes]]:
    """The response closes it, unless writing it fails."""
    file = TemporaryFile()  # noqa: SIM115
    try:
        yield file
    except BaseException:
        file.close()
        raise
    file.seek(0)


def _attachment(file: IO[bytes], content_type: str, name: str) -> web.Response:
    name = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[-150:]
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return web.Response(body=file, content_type=content_type, charset="utf-8", headers=headers)
