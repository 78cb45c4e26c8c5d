"""`pgguard ledger`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Final

import click
import psycopg

from pgguard.cli.options import option
from pgguard.ledger import admin
from pgguard.policy.file.values import format_duration, parse_duration

CONNECT_TIMEOUT: Final = 10

dsn_option = option(
    "--dsn", required=True, help="The database, directly, as a role that no agent can use."
)


@click.group()
def command() -> None:
    """Manage the ledger, which keys and duplicate_window need in each database."""


@command.command()
@dsn_option
def install(dsn: str) -> None:
    """Create or upgrade the ledger. It is safe to repeat, also while agents work."""
    with connected(dsn) as connection:
        found = admin.install(connection)
        state = {0: "Installed", admin.VERSION: "Up to date:"}.get(found, "Upgraded to")
        click.echo(f"{state} ledger version {admin.VERSION} in database {connection.info.dbname}.")
        if connection.info.parameter_status("is_superuser") != "on":
            owner = connection.info.user
            click.echo(f"Its owner, {owner}, can change markers: no agent may use that role.")


@command.command()
@dsn_option
@option(
    "--older-than",
    type=parse_duration,
    default="30d",
    metavar="DURATION",
    help="Such as 12h or 90d. Work whose marker is gone can be applied again.",
)
def prune(dsn: str, older_than: float) -> None:
    """Remove old markers."""
    with connected(dsn) as connection:
        counts = admin.prune(connection, older_than)
    keys, digests = counts.pop("keys"), counts.pop("digests")
    age = format_duration(older_than)
    click.echo(f"Removed markers older than {age}: {keys} for keys, {digests} for duplicates.")
    for part, count in counts.items():
        click.echo(f"Removed {part} older than {age}: {count}.")


@contextmanager
def connected(dsn: str) -> Iterator[psycopg.Connection[Any]]:
    try:
        with psycopg.connect(
            dsn, autocommit=True, prepare_threshold=None, connect_timeout=CONNECT_TIMEOUT
        ) as connection:
            yield connection
    except (psycopg.Error, admin.LedgerError) as error:
        raise click.ClickException(str(error).strip()) from None
