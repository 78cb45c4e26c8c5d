"""`pgguard journal log`."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from itertools import groupby
from typing import Final

import click
import msgspec

from pgguard.approvals.text import literal
from pgguard.cli.ledger import connected, dsn_option
from pgguard.cli.text import printable
from pgguard.cli.undo import parse_time
from pgguard.undo import log, records
from pgguard.undo.log import Entry
from pgguard.undo.model import UndoError
from pgguard.undo.records import Change, Image, Record

TIME_HELP: Final = (
    "Such as 2025-03-01T14:30Z, in local time if it has no zone, or 2h for 2 hours ago."
)


@click.command("log")
@dsn_option
@click.option("--table", required=True, metavar="TABLE", help="Such as orders or sales.orders.")
@click.option(
    "--key",
    multiple=True,
    metavar="COLUMN=VALUE",
    help="One row, by its primary key, such as id=7. Repeat it for each column of the key.",
)
@click.option("--user", metavar="ROLE", help="Only this login role's changes.")
@click.option("--since", type=parse_time, metavar="TIME", help=TIME_HELP)
@click.option("--until", type=parse_time, metavar="TIME", help="Likewise.")
@click.option(
    "--limit",
    type=click.IntRange(1, log.MAX_ENTRIES),
    default=100,
    show_default=True,
    help="The most changes to list.",
)
@click.option(
    "--json", "as_json", is_flag=True, help="Print the result as JSON, with whole values."
)
def command(
    dsn: str,
    table: str,
    key: tuple[str, ...],
    user: str | None,
    since: datetime | timedelta | None,
    until: datetime | timedelta | None,
    limit: int,
    as_json: bool,
) -> None:
    """Show what agents did to a row, or to a table's rows, newest first."""
    try:
        with connected(dsn) as connection:
            found = log.entries(
                connection,
                table,
                log.parse_key(key),
                role=user,
                since=since,
                until=until,
                most=limit + 1,
                longest=records.WHOLE_VALUES if as_json else records.SHORT_VALUES,
            )
    except UndoError as error:
        raise click.ClickException(printable(str(error))) from None
    shown, has_more = found[:limit], len(found) > limit
    if as_json:
        document = {"changes": [_as_json(each) for each in shown], "more": has_more}
        click.echo(msgspec.json.format(msgspec.json.encode(document)))
        return
    for _, group in groupby(shown, key=lambda entry: entry.record.work.id):
        for line in _lines(list(group)):
            click.echo(printable(line))
    if has_more:
        click.echo(f"These are the newest {limit:,}. For more, raise --limit or give --until.")
    elif not shown:
        click.echo(
            "The journal holds no such change. It has only work under `journal = true` in watched"
            " tables, until that is pruned."
        )


def _as_json(entry: Entry) -> dict[str, object]:
    record, change = entry
    return {
        "at": record.work.at,
        "receipt": record.work.receipt_id,
        "user": record.work.role,
        "subject": record.subject,
        "settings": record.settings,
        "action": change.action,
        **change._asdict(),
        "statements": [sql for sql, _ in record.statements],
        "approval": record.approval and record.approval._asdict(),
        "undone": [
            {"receipt": each.receipt_id, "by": each.by, "at": each.at, "partly": each.is_partial}
            for each in record.undos
        ],
        "undoes": record.work.undoes or [],
    }


def _lines(entries: list[Entry]) -> Iterator[str]:
    record = entries[0].record
    work, whom = record.work, record.for_whom()
    yield f"{_utc(work.at)}  {work.receipt_id}, by {work.role}" + (whom and f" for {whom}")
    for _, change in entries:
        yield from (f"  {line}" for line in _change(change))
    yield from (f"  {line}" for line in _circumstances(record))
    yield ""


def _change(change: Change) -> Iterator[str]:
    yield f"{change.action} {change.table}" + (f" ({_values(change.key)})" if change.key else "")
    if change.before is not None and change.after is not None:
        for name in change.changed:
            old, new = literal(change.before.get(name)), literal(change.after.get(name))
            yield f"  {name}: {old} -> {new}"
        rest = {name: v for name, v in change.before.items() if name not in change.changed}
    else:
        rest = change.before or change.after or {}
    if rest := {name: value for name, value in rest.items() if name not in change.key}:
        yield f"  {_values(rest)}"
    if change.hidden:
        yield f"  not shown: {', '.join(change.hidden)}"


def _circumstances(record: Record) -> Iterator[str]:
    for sql, times in record.statements:
        yield f"| {' '.join(sql.split())}" + (f"  ({times} times)" if times > 1 else "")
    if record.work.undoes:
        yield f"It undid {', '.join(record.work.undoes[:10])}."
    if approval := record.approval:
        yield f"Approved by {approval.by} at {_utc(approval.at)}, as {approval.request}."
    for undo in record.undos:
        verb = "Partly undone" if undo.is_partial else "Undone"
        yield f"{verb} by {undo.by} at {_utc(undo.at)}, as {undo.receipt_id}."


def _values(image: Image) -> str:
    return ", ".join(f"{name} = {literal(value)}" for name, value in image.items())


def _utc(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"
