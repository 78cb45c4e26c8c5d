"""`pgguard journal`."""

import json
from typing import Any, Final

import click
import psycopg

from pgguard.cli import journal_log
from pgguard.cli.ledger import connected, dsn_option, event_trigger_option, set_event_trigger
from pgguard.cli.options import option
from pgguard.cli.text import printable
from pgguard.policy.decide.wording import first_few
from pgguard.policy.file.values import parse_duration
from pgguard.schema import admin, watching
from pgguard.schema.watching import Action, State, Table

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
GOALS: Final = {Action.WATCH: "watched", Action.UNWATCH: "unwatched", Action.IGNORE: "ignored"}

Connection = psycopg.Connection[Any]


@click.group()
def command() -> None:
    """Choose the tables whose changes `journal = true` records, and read a row's history."""


command.add_command(journal_log.command)


@command.command()
@click.argument("patterns", nargs=-1, metavar="[PATTERN]...")
@dsn_option
@print_option
@timeout_option
@event_trigger_option
def watch(
    patterns: tuple[str, ...],
    dsn: str,
    only_print: bool,
    lock_timeout: float,
    event_trigger: bool | None,
) -> None:
    """Watch tables, such as 'public.*' or orders, with their partitions and children.

    The patterns are stored, and hold for tables made through pgguard later. With no pattern, this
    applies those stored to the tables that were made in other ways, and mends broken triggers.
    """
    with connected(dsn) as connection:
        failures = _change(connection, Action.WATCH, patterns, only_print, lock_timeout)
        if event_trigger is not None and only_print:
            _print(watching.to_set_event_trigger(event_trigger))
        elif event_trigger is not None:
            set_event_trigger(connection, event_trigger)
    raise SystemExit(int(failures > 0))


@command.command()
@patterns_argument
@dsn_option
@print_option
@timeout_option
def unwatch(patterns: tuple[str, ...], dsn: str, only_print: bool, lock_timeout: float) -> None:
    """Stop watching tables. What is already recorded can still be undone."""
    with connected(dsn) as connection:
        failures = _change(connection, Action.UNWATCH, patterns, only_print, lock_timeout)
    raise SystemExit(int(failures > 0))


@command.command()
@patterns_argument
@dsn_option
@print_option
@timeout_option
def ignore(patterns: tuple[str, ...], dsn: str, only_print: bool, lock_timeout: float) -> None:
    """Mark logs and audit trails: never recorded, never undone, and no bar to an undo."""
    with connected(dsn) as connection:
        failures = _change(connection, Action.IGNORE, patterns, only_print, lock_timeout)
    raise SystemExit(int(failures > 0))


@command.command()
@dsn_option
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def status(dsn: str, as_json: bool) -> None:
    """List the tables, whether each is watched, and the stored patterns."""
    with connected(dsn) as connection:
        tables, size = watching.status(connection)
        patterns = watching.stored_patterns(connection)
        has_event_trigger = watching.has_event_trigger(connection)
    tables = [table for table in tables if not table.is_partitioned]
    if as_json:
        document = {
            "tables": [
                {"name": t.name, "state": t.state, "primary_key": t.has_key} for t in tables
            ],
            "patterns": [each._asdict() for each in patterns],
            "event_trigger": has_event_trigger,
            "bytes": size,
        }
        click.echo(json.dumps(document, indent=2))
        return
    for table in tables:
        is_plain = table.has_key or table.state is State.IGNORED
        note = NOTES.get(table.state, "" if is_plain else "no primary key")
        click.echo(printable(f"{table.state:10} {table.name}" + (note and f" ({note})")))
    if patterns:
        stored = [
            f"{p.action} {p.pattern}" + (f" (by {p.role})" if p.role else "") for p in patterns
        ]
        click.echo(printable(f"Stored patterns: {', '.join(stored)}."))
    if has_event_trigger:
        click.echo("An event trigger watches new tables that match.")
    watched = sum(table.state is State.WATCHED for table in tables)
    click.echo(f"Watched: {watched} of {len(tables)}. The journal takes {size / 1e6:,.1f} MB.")


def _change(
    connection: Connection,
    action: Action,
    patterns: tuple[str, ...],
    only_print: bool,
    lock_timeout: float,
) -> int:
    """Stores the patterns, and brings the tables that they match into line. Counts the failures."""
    storing = [watching.to_store(action, pattern) for pattern in patterns]
    with admin.transaction(connection), connection.transaction(force_rollback=only_print):
        chosen = _choose(connection, patterns)
        for statement in storing:
            connection.execute(statement)
        tables = [table for table in watching.status(connection)[0] if table.oid in chosen]
    if only_print:
        _print(storing)
    spared = {table.oid for table in tables if action is not Action.WATCH or table.is_left_out()}
    adding = [table for table in tables if table.oid not in spared and table.to_watch()]
    barred = watching.exposures(connection, adding)
    failed = []

    def run(table: Table, statements: list[str], goal: str) -> None:
        problem = barred.get(table.oid)
        if not problem and not only_print:
            problem = watching.change(connection, statements, lock_timeout)
        if problem:
            failed.append(table)
            click.echo(printable(f"Skipped {table.name}: {problem}."), err=True)
        elif only_print:
            _print(statements)
        else:
            subject = "new partitions of " * table.is_partitioned + table.name
            click.echo(printable(f"Now {goal}: {subject}"))

    for table in adding:
        run(table, table.to_watch(), "watched")
    if adding and spared and not only_print:  # a parent's trigger has reached all its partitions
        tables = [table for table in watching.status(connection)[0] if table.oid in chosen]
    for table in tables:
        if table.oid in spared and table.to_unwatch():
            run(table, table.to_unwatch(), "ignored" if table.intent == "ignore" else "unwatched")
    if not only_print:
        holding = [table for table in tables if not table.is_partitioned]
        left = [t for t in holding if action is Action.WATCH and t.oid in spared]
        matched = [table for table in holding if table not in left]
        done = len({table.oid for table in matched} - {table.oid for table in failed})
        click.echo(f"{done} of {len(matched)} matching tables are {GOALS[action]}.")
        if patterns and left:
            names = first_few([table.name for table in left])
            click.echo(
                printable(f"Still ignored: {names}. To watch one, name it with no wildcard.")
            )
    return len(failed)


def _choose(connection: Connection, patterns: tuple[str, ...]) -> set[int]:
    tables = watching.status(connection)[0]
    if not patterns:
        chosen = {t.oid for t in tables if t.to_unwatch() or (t.intent and t.is_applications)}
        if not (chosen or watching.stored_patterns(connection)):
            raise click.ClickException("no pattern is stored yet: give one, such as 'public.*'")
        return chosen
    chosen = set()
    for pattern in patterns:
        found = watching.matching(connection, tables, pattern)
        if not found:
            raise click.ClickException(
                f"no table matches {pattern}, so nothing was changed. Names are case-sensitive, and"
                " views and foreign tables cannot be watched"
            )
        chosen |= found
    return chosen


def _print(statements: list[str]) -> None:
    click.echo("".join(f"{each};\n" for each in statements), nl=False)
