"""`pgguard ledger`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click
import psycopg

from pgguard.cli.options import option
from pgguard.cli.text import printable
from pgguard.policy.file.values import format_duration, parse_duration
from pgguard.schema import admin, watching
from pgguard.schema.pruning import prune_rows
from pgguard.wire import libpq

dsn_option = option(
    "--dsn", required=True, help="The database, directly, as a role that no agent can use."
)
event_trigger_option = click.option(
    "--event-trigger/--no-event-trigger",
    default=None,
    help="Add or remove an event trigger that watches new tables, however they are made.",
)


@click.group()
def command() -> None:
    """Manage the ledger, which holds each database's keys, approvals and journal."""


@command.command()
@dsn_option
@click.option(
    "--publish",
    is_flag=True,
    help="Go ahead though a publication takes the ledger's tables. Install on subscribers first.",
)
@click.option(
    "--backup-role",
    "backup_roles",
    multiple=True,
    metavar="ROLE",
    help="Let this role dump the ledger, though it also writes to tables. It can be repeated.",
)
@click.option(
    "--private",
    is_flag=True,
    help="Where the ledger cannot be both dumped and kept secret, go ahead and keep it secret.",
)
@event_trigger_option
def install(
    dsn: str,
    publish: bool,
    backup_roles: tuple[str, ...],
    private: bool,
    event_trigger: bool | None,
) -> None:
    """Create or upgrade the ledger. It is safe to repeat, also while agents work."""
    with connected(dsn) as connection:
        try:
            found = admin.install(
                connection, publish=publish, backup_roles=backup_roles, private=private, tell=warn
            )
        except admin.TablesBusyError as error:
            if error.found < admin.VERSION:
                _report_install(connection, error.found)
            raise
        _report_install(connection, found)
        for notice in watching.renew(connection):
            warn(printable(notice))
        if event_trigger is not None:
            set_event_trigger(connection, event_trigger)


def set_event_trigger(connection: psycopg.Connection[Any], is_wanted: bool) -> None:
    if watching.has_event_trigger(connection) != is_wanted:
        try:
            with admin.transaction(connection):
                connection.execute(";".join(watching.to_set_event_trigger(is_wanted)))
        except psycopg.errors.InsufficientPrivilege as error:
            raise click.ClickException(
                f"the event trigger was left as it is: {error.diag.message_primary}. That takes a"
                " superuser, or a hosted service's administrator. With none, run"
                " `pgguard journal watch` after each deploy"
            ) from None
    click.echo(f"{'An' if is_wanted else 'No'} event trigger watches new tables that match.")


def warn(notice: str) -> None:
    click.echo(notice, err=True)


def _report_install(connection: psycopg.Connection[Any], found: int) -> None:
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
@option(
    "--journal-older-than",
    type=parse_duration,
    default="7d",
    metavar="DURATION",
    help="Work whose rows are gone from the journal cannot be undone.",
)
def prune(dsn: str, older_than: float, journal_older_than: float) -> None:
    """Remove old markers, and old rows from the journal."""
    with connected(dsn) as connection:
        transactions, rows = prune_rows(connection, journal_older_than)
        counts = admin.prune(connection, older_than)
    keys, digests = counts.pop("keys"), counts.pop("digests")
    age = format_duration(older_than)
    click.echo(f"Removed markers older than {age}: {keys} for keys, {digests} for duplicates.")
    counts.pop("journal", None)  # records that only said that their rows were gone
    for part, count in counts.items():
        click.echo(f"Removed {part} older than {age}: {count}.")
    click.echo(
        f"Removed the journal's rows older than {format_duration(journal_older_than)}: {rows}."
        f" Transactions that can no longer be undone: {transactions}."
    )


@contextmanager
def connected(dsn: str) -> Iterator[psycopg.Connection[Any]]:
    try:
        psycopg.conninfo.conninfo_to_dict(dsn)
    except psycopg.ProgrammingError:
        # libpq's message would quote the DSN, password and all.
        raise click.UsageError("--dsn is not a postgresql:// URL or a key=value string") from None
    try:
        with libpq.connect(dsn, autocommit=True) as connection:
            yield connection
    except (psycopg.Error, admin.LedgerError) as error:
        raise click.ClickException(str(error).strip()) from None
