"""`pgguard undo`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from datetime import datetime, timedelta
from typing import Final, cast

import click
import msgspec
from rich.console import Console
from rich.progress import Progress as Bar

from pgguard.cli import undo_output
from pgguard.cli.ledger import connected, dsn_option
from pgguard.cli.text import printable
from pgguard.policy.file.values import parse_duration
from pgguard.undo import history, runner
from pgguard.undo.model import Connection, Progress, Report, State, UndoError

LARGE_ROWS: Final = 5_000
LARGE_STEPS: Final = 100
STAGES: Final = ("reading", "checking", "writing")


def parse_time(text: str) -> datetime | timedelta:
    try:
        return timedelta(seconds=parse_duration(text))
    except ValueError:
        pass
    try:
        return datetime.fromisoformat(text).astimezone()
    except (ValueError, OverflowError):
        raise ValueError(
            f"{text!r} is neither a time such as 2025-03-01T14:30Z nor a duration such as 2h"
        ) from None


# Only the DSN can come from the environment: what to undo, and --yes, must be typed.
@click.command()
@click.argument("receipt_id", required=False)
@dsn_option
@click.option("--user", metavar="ROLE", help="With --since: undo all that this login role did.")
@click.option(
    "--since",
    type=parse_time,
    metavar="TIME",
    help="Such as 2025-03-01T14:30Z, in local time if it has no zone, or 2h for two hours ago.",
)
@click.option(
    "--keep",
    multiple=True,
    metavar="COLUMN",
    help="Leave this column as it is, such as updated_at or orders.updated_at. Can be repeated.",
)
@click.option(
    "--until", type=parse_time, metavar="TIME", help="With --since: leave the work after this time."
)
@click.option(
    "--table",
    "tables",
    multiple=True,
    metavar="TABLE",
    help="Undo only the changes to this table, such as orders or shop.*. Can be repeated.",
)
@click.option(
    "--skip-conflicts", is_flag=True, help="Leave the rows that conflict, and undo the others."
)
@click.option(
    "--despite",
    multiple=True,
    metavar="TRIGGER",
    help="Go ahead although this trigger or rule may have derived other data. Can be repeated.",
)
@click.option("--yes", is_flag=True, help="Do it. Without this, the undo is tried and rolled back.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def command(
    receipt_id: str | None,
    dsn: str,
    user: str | None,
    since: datetime | timedelta | None,
    keep: tuple[str, ...],
    until: datetime | timedelta | None,
    tables: tuple[str, ...],
    skip_conflicts: bool,
    despite: tuple[str, ...],
    yes: bool,
    as_json: bool,
) -> None:
    """Take back a journaled transaction, or all that a role did since a time.

    Exits 0 when what was asked is done, can be done or was done before, 1 when it cannot be done
    and nothing changed, and 2 on bad usage.
    """
    if (since is None) == (receipt_id is None) or (since is not None and not user):
        raise click.UsageError("give either a RECEIPT_ID, or --user and --since")
    if until is not None and since is None:
        raise click.UsageError("--until needs --user and --since")
    try:
        with connected(dsn) as connection, _progress() as report:
            if since is None:
                work = [history.find(connection, receipt_id or "", user)]
            else:
                work = history.since(connection, user or "", since)
            end = None if until is None else _moment(connection, until)
            if since is not None and end is not None and end < _moment(connection, since):
                raise click.UsageError("--until is earlier than --since")
            result = (runner.apply if yes else runner.plan)(
                connection,
                work,
                keep,
                report,
                tables=tables,
                until=end,
                skip_conflicts=skip_conflicts,
                despite=despite,
            )
    except click.UsageError:
        raise
    except (UndoError, click.ClickException) as error:
        kind = error.kind if isinstance(error, UndoError) else "failed"
        if as_json:
            _print_json({"state": "error", "error": {"kind": kind, "message": str(error)}})
            raise SystemExit(1) from None
        assurance = "" if kind == "outcome_unknown" else " Nothing was changed."
        raise click.ClickException(printable(f"{str(error).rstrip('.')}.{assurance}")) from None
    if as_json:
        _print_json(asdict(result))
    else:
        for line in undo_output.lines(result):
            click.echo(printable(line))
    raise SystemExit(int(result.state is State.CONFLICT))


def _moment(connection: Connection, time: datetime | timedelta) -> datetime:
    """By the server's clock, which stamps the work."""
    if isinstance(time, datetime):
        return time
    with history.transaction(connection):
        [(moment,)] = connection.execute("SELECT now() - %s", [time])
    return cast(datetime, moment)


def _print_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)))


@contextmanager
def _progress() -> Iterator[Report]:
    """For large work, on standard error: a bar on a terminal, and else a line for each stage."""
    console = Console(stderr=True)
    bar = Bar(console=console, transient=True)
    task = bar.add_task("")

    def report(now: Progress) -> None:
        many = now.steps >= LARGE_STEPS
        if now.rows < LARGE_ROWS and not many:
            return
        rows = undo_output.count(now.rows, "row")
        title = f"Transaction {now.step:,} of {now.steps:,}: {now.stage} {rows}"
        if console.is_terminal:
            bar.start()
            done = now.step - 1 + STAGES.index(now.stage) / len(STAGES)
            bar.update(task, description=title, completed=done, total=now.steps)
        elif now.rows >= LARGE_ROWS or now.step % LARGE_STEPS == 0:
            click.echo(title, err=True)

    try:
        yield report
    finally:
        if console.is_terminal:
            bar.stop()
