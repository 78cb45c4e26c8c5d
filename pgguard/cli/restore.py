"""`pgguard restore`."""

from collections.abc import Iterator
from typing import Final

import click
import msgspec

from pgguard.cli.ledger import connected, dsn_option
from pgguard.cli.text import printable
from pgguard.restore import runner
from pgguard.restore.model import Result, State
from pgguard.undo import history
from pgguard.undo.model import UndoError

MAX_SHOWN: Final = 50


@click.command()
@click.argument("receipt_id")
@dsn_option
@click.option(
    "--user", metavar="ROLE", help="The login that did the work, if several claim the id."
)
@click.option("--yes", is_flag=True, help="Do it. Without this, it is tried and rolled back.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def command(receipt_id: str, dsn: str, user: str | None, yes: bool, as_json: bool) -> None:
    """Bring back the tables, columns and values that a transaction dropped or retyped.

    Exits 0 when it is done, can be done or was done before, 1 when it cannot be done and nothing
    changed, and 2 on bad usage.
    """
    try:
        with connected(dsn) as connection:
            work = history.find(connection, receipt_id, user)
            result = (runner.apply if yes else runner.plan)(connection, work)
    except click.UsageError:
        raise
    except (UndoError, click.ClickException) as error:
        kind, cause = getattr(error, "kind", "failed"), str(error).rstrip(".")
        if as_json:
            _print_json({"state": "error", "error": {"kind": kind, "message": cause}})
            raise SystemExit(1) from None
        ending = "." if kind == "outcome_unknown" else ". Nothing was changed."
        raise click.ClickException(printable(cause + ending)) from None
    if as_json:
        _print_json(result)
    else:
        click.echo("\n".join(map(printable, _lines(result))))


def _print_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)))


def _lines(result: Result) -> Iterator[str]:
    if result.restored_at is not None:
        when = f"{result.restored_at.astimezone():%Y-%m-%d %H:%M:%S %Z}"
        yield f"{result.receipt_id} was already restored, by {result.restored_by} at {when}."
        return
    is_done = result.state is State.RESTORED
    yield f"Restored from {result.receipt_id}:" if is_done else "This would bring back:"
    yield from [f"  {each}" for each in result.data + result.objects[:MAX_SHOWN]]
    if len(result.objects) > MAX_SHOWN:
        yield f"  ... and {len(result.objects) - MAX_SHOWN:,} more, which --json lists"
    if result.left_out:
        yield "Not brought back:" if is_done else "It cannot bring back:"
        yield from [f"  {each}" for each in result.left_out]
    if not is_done:
        yield "Nothing was changed: add --yes to do it."
