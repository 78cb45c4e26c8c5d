"""`pgguard undo`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from datetime import datetime, timedelta
from typing import Final

import click
import msgspec
from rich.console import Console
from rich.progress import Progress as Bar

from pgguard.cli.ledger import connected, dsn_option
from pgguard.cli.text import printable
from pgguard.policy.file.values import parse_duration
from pgguard.undo import history, runner
from pgguard.undo.model import Progress, Report, Result, State, Step, UndoError

LARGE_ROWS: Final = 5_000
LARGE_STEPS: Final = 100
MAX_SHOWN: Final = 20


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
@click.option("--yes", is_flag=True, help="Do it. Without this, the undo is tried and rolled back.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def command(
    receipt_id: str | None,
    dsn: str,
    user: str | None,
    since: datetime | timedelta | None,
    keep: tuple[str, ...],
    yes: bool,
    as_json: bool,
) -> None:
    """Take back a journaled transaction, or all that a role did since a time.

    Exits 0 when it is done, can be done or was done before, 1 when it cannot be done and nothing
    changed, and 2 on bad usage.
    """
    if (since is None) == (receipt_id is None) or (since is not None and not user):
        raise click.UsageError("give either a RECEIPT_ID, or --user and --since")
    try:
        with connected(dsn) as connection, _progress() as report:
            if since is None:
                work = [history.find(connection, receipt_id or "", user)]
            else:
                work = history.since(connection, user or "", since)
            result = (runner.apply if yes else runner.plan)(connection, work, keep, report)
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
        for line in _lines(result):
            click.echo(printable(line))
    raise SystemExit(int(result.state is State.CONFLICT))


def _print_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)))


def _lines(result: Result) -> Iterator[str]:
    for work in result.already_undone[:MAX_SHOWN]:
        yield f"{work.receipt_id} was already undone, by {work.undone_by}."
    for step in result.steps[:MAX_SHOWN]:
        yield from _step_lines(step)
    if len(result.steps) > MAX_SHOWN:
        yield f"... and {len(result.steps) - MAX_SHOWN:,} earlier transactions, which --json lists."
    if result.triggers:
        yield f"Triggers that are off during the undo: {', '.join(result.triggers)}."
    rows = _count(
        sum(t.restore + t.revert + t.remove for s in result.steps for t in s.tables), "row"
    )
    total = f"{rows} in {_count(len(result.steps), 'transaction')}"
    if result.state is State.CONFLICT:
        yield ""
        yield f"{_count(result.conflict_count, 'conflict')} in {result.steps[-1].work.receipt_id}:"
        yield from [f"  {conflict}" for conflict in result.conflicts[:MAX_SHOWN]]
        if result.conflict_count > MAX_SHOWN:
            yield f"  ... and {result.conflict_count - MAX_SHOWN:,} more"
        yield "Nothing was changed."
    elif result.state is State.READY:
        yield f"This would undo {total}, with no conflict. Nothing was changed: add --yes to do it."
    elif result.receipt:
        yield f"Undid {total}. The undo's own receipt is {result.receipt['id']}."
    elif not result.already_undone:
        yield "The journal holds no such work, so there is nothing to undo."


def _step_lines(step: Step) -> Iterator[str]:
    work = step.work
    yield f"{work.receipt_id}, by {work.role} at {work.at.astimezone():%Y-%m-%d %H:%M:%S %Z}"
    width = max([len(each.table) for each in step.tables], default=0)
    for each in step.tables:
        columns = f" ({', '.join(each.columns)})" if each.columns else ""
        actions = [
            each.restore and f"restore {_count(each.restore, 'deleted row')}",
            each.revert and f"revert {_count(each.revert, 'updated row')}{columns}",
            each.remove and f"remove {_count(each.remove, 'inserted row')}",
        ]
        yield f"  {each.table:{width}}  {', '.join([action for action in actions if action])}"
    if not step.tables:
        yield "  no row to change"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


@contextmanager
def _progress() -> Iterator[Report]:
    """For large work, on standard error: a bar on a terminal, and else a line for each stage."""
    console = Console(stderr=True)
    bar = Bar(console=console, transient=True)
    task = bar.add_task("")

    def report(now: Progress) -> None:
        many = now.steps >= LARGE_STEPS
        if now.total < LARGE_ROWS and not many:
            return
        title = f"Transaction {now.step:,} of {now.steps:,}: {now.stage} {_count(now.total, 'row')}"
        if console.is_terminal:
            bar.start()
            done, total = (now.step, now.steps) if many else (now.done, now.total)
            bar.update(task, description=title, completed=done, total=total)
        elif not now.done and (now.total >= LARGE_ROWS or now.step % LARGE_STEPS == 0):
            click.echo(title, err=True)

    try:
        yield report
    finally:
        if console.is_terminal:
            bar.stop()
