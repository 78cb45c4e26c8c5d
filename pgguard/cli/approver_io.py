"""What `approvers`, `approvals` and `agents` share: a connection, and output that stays text."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

import click
import psycopg

from pgguard.approvals.text import explain, one_line, visible
from pgguard.cli.options import option
from pgguard.schema.admin import LedgerError
from pgguard.wire import libpq

dsn_option = option("--dsn", required=True, help="The database, directly, as yourself.")


@contextmanager
def connected(dsn: str, as_json: bool = False) -> Iterator[psycopg.Connection[Any]]:
    try:
        psycopg.conninfo.conninfo_to_dict(dsn)
    except psycopg.ProgrammingError:  # libpq's message would quote the DSN, password and all
        raise click.UsageError("--dsn is not a postgresql:// URL or a key=value string") from None
    try:
        with libpq.connect(dsn, autocommit=True) as connection:
            yield connection
    except (psycopg.Error, LedgerError) as error:
        if as_json:
            print_json({"errors": [explain(error)]})
        raise click.ClickException(visible(explain(error))) from None


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2, default=lambda time: time.astimezone(UTC).isoformat()))


def when(time: datetime | None) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M:%S}Z" if time else ""


def line(text: str, indent: str = "") -> None:
    click.echo(indent + one_line(text))


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    for row in [headings, *rows]:
        line("  ".join(map(str.ljust, row, widths)).rstrip())
