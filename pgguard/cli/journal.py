"""`pgguard journal`."""

import json
from collections.abc import Callable
from typing import Final

import click

from pgguard.cli.ledger import connected, dsn_option
from pgguard.cli.options import option
from pgguard.cli.text import printable
from pgguard.policy.file.patterns import QualifiedGlobs
from pgguard.policy.file.values import parse_duration
from pgguard.schema import watching
from pgguard.schema.watching import State, Table

patterns_argument = click.argument("patterns", nargs=-1, required=True, metavar="PATTERN...")
print_option = click.option(
    "--print", "only_print", is_flag=True, help="Print the SQL, and change nothing."
)
timeout_option = option(
    "--lock-timeout",
    type=parse_duration,
    default="2s",
    metavar="DURATION",
    help="How long to wait for each table. Its users queue behind the wait.",
)
NOTES: Final = {
    State.BROKEN: "its trigger is disabled, altered or made for another key; watch it again"
}


@click.group()
def command() -> None:
    """Choose the tables whose changes `journal = true` records."""


@command.command()
@patterns_argument
@dsn_option
@print_option
@timeout_option
def watch(patterns: tuple[str, ...], dsn: str, only_print: bool, lock_timeout: float) -> None:
    """Watch tables, such as 'public.*' or orders, with their partitions and children.

    Repeat it to pick up new tables and partitions.
    """
    _change(dsn, patterns, Table.to_watch, "watched", only_print, lock_timeout)


@command.command()
@patterns_argument
@dsn_option
@print_option
@timeout_option
def unwatch(patterns: tuple[str, ...], dsn: str, only_print: bool, lock_timeout: float) -> None:
    """Stop watching tables. What is already recorded can still be undone."""
    _change(dsn, patterns, Table.to_unwatch, "unwatched", only_print, lock_timeout)


@command.command()
@dsn_option
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def status(dsn: str, as_json: bool) -> None:
    """List the tables, and whether each is watched."""
    with connected(dsn) as connection:
        tables, size = watching.status(connection)
    if as_json:
        listed = [{"name": t.name, "state": t.state, "primary_key": t.has_key} for t in tables]
        click.echo(json.dumps({"tables": listed, "bytes": size}, indent=2))
        return
    for table in tables:
        note = NOTES.get(table.state, "" if table.has_key else "no primary key")
        click.echo(printable(f"{table.state:10} {table.name}" + (note and f" ({note})")))
    watched = sum(table.state is State.WATCHED for table in tables)
    click.echo(f"Watched: {watched} of {len(tables)}. The journal takes {size / 1e6:,.1f} MB.")


def _change(
    dsn: str,
    patterns: tuple[str, ...],
    statements: Callable[[Table], list[str]],
    goal: str,
    only_print: bool,
    lock_timeout: float,
) -> None:
    with connected(dsn) as connection:
        tables = _matching(watching.status(connection)[0], patterns)
        pending = [table for table in tables if statements(table)]
        barred = watching.exposures(connection, pending) if statements is Table.to_watch else {}
        failures = 0
        for table in pending:
            problem = barred.get(table.oid)
            if not problem and not only_print:
                problem = watching.change(connection, statements(table), lock_timeout)
            if problem:
                failures += 1
                click.echo(printable(f"Skipped {table.name}: {problem}."), err=True)
            elif only_print:
                click.echo("".join(f"{each};\n" for each in statements(table)), nl=False)
            else:
                click.echo(printable(f"Now {goal}: {table.name}"))
    if not only_print:
        click.echo(f"{len(tables) - failures} of {len(tables)} matching tables are {goal}.")
    raise SystemExit(int(failures > 0))


def _matching(tables: list[Table], patterns: tuple[str, ...]) -> list[Table]:
    chosen: set[int] = set()
    for pattern in patterns:
        globs = QualifiedGlobs([pattern])
        found = {t.oid for t in tables if any(globs.surely(*name) for name in t.lineage)}
        if not found:
            raise click.ClickException(
                f"no table matches {pattern}, so nothing was changed. Names are case-sensitive, and"
                " views and foreign tables cannot be watched"
            )
        chosen |= found
    return [table for table in tables if table.oid in chosen]
