"""`pgguard run`."""

import json
import signal
import sys
from typing import IO, Final

import click
import psycopg
from psycopg.conninfo import conninfo_to_dict

from pgguard.cli.options import option
from pgguard.client.answers import Answer, Outcome
from pgguard.client.client import Client
from pgguard.client.connection import UnguardedError
from pgguard.policy.decide.refusal import SQLSTATES
from pgguard.policy.file.values import parse_duration
from pgguard.run.file import UnusableError, read_unit
from pgguard.run.runner import Runner

REFUSED: Final = 3
WAITING: Final = 5
EXIT_CODES: Final = {
    Outcome.COMMITTED: 0,
    Outcome.ALREADY_APPLIED: 0,
    Outcome.ROLLED_BACK: 1,
    Outcome.UNKNOWN: 4,
}
# Rules of class 08 report a lost connection, not a verdict on the file.
VERDICTS: Final = {rule.value for rule, code in SQLSTATES.items() if not code.startswith("08")}


@click.command()
@option("--dsn", required=True, help="The database, through an enforcing pgguard proxy.")
@option("--key", help="The name under which the file is applied once.  [default: its hash]")
@option(
    "--timeout",
    type=parse_duration,
    default="1h",
    metavar="DURATION",
    help="How long the transaction may take.",
)
@option("--wait", is_flag=True, help="If it needs approval, wait for the decision.")
@option("--preview", is_flag=True, help="Say what the file would change, and keep nothing.")
@click.argument("file", type=click.File("rb"))
def command(
    dsn: str, key: str | None, timeout: float, wait: bool, preview: bool, file: IO[bytes]
) -> None:
    """Run a SQL file as one transaction, at most once, and print its receipt as JSON.

    \b
    Exit status:
      0  committed, already applied, or previewed
      1  rolled back
      2  bad usage: nothing was sent
      3  refused by pgguard: nothing was kept
      4  unknown: run the same command again
      5  waiting for approval: nothing was kept
    """
    try:
        conninfo_to_dict(dsn)
        client = Client(dsn, timeout=timeout, name="pgguard run")
        runner = Runner(client, read_unit(file, key), preview)
        # Exiting on the spot would leave nobody to find out what became of the transaction.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: client.interrupt())
        answer = runner.run_when_decided(_say_waiting) if wait else runner.run()
    except UnusableError as error:
        raise click.UsageError(f"cannot run {file.name}: {error}") from None
    except (UnguardedError, psycopg.ProgrammingError) as error:
        raise click.BadParameter(str(error).strip(), param_hint="--dsn") from None
    click.echo(json.dumps(runner.report(answer), indent=2))
    sys.exit(REFUSED if runner.has_expired else exit_code(answer))


def _say_waiting(request: str) -> None:
    click.echo(f"Waiting for a decision on {request}", err=True)


def exit_code(answer: Answer) -> int:
    if answer.preview is not None:
        return 0
    if answer.is_held:
        return WAITING
    if answer.outcome is Outcome.ROLLED_BACK and answer.failure and answer.failure.rule in VERDICTS:
        return REFUSED
    return EXIT_CODES[answer.outcome]
