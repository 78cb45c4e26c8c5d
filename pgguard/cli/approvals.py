"""`pgguard approvals`."""

from dataclasses import asdict
from typing import Any

import click
import msgspec
from psycopg import Connection

from pgguard.approvals import requests
from pgguard.approvals.wording import row_limit
from pgguard.cli.approval_output import print_request
from pgguard.cli.approvals_apply import apply, id_argument, retry
from pgguard.cli.approver_io import connected, dsn_option, line, print_json, print_table, when
from pgguard.cli.policy_output import json_option
from pgguard.schema.admin import LedgerError

note_option = click.option("--note", help="For the agent, and for the record.")


@click.group()
def command() -> None:
    """Read and decide what agents have asked to do."""


command.add_command(apply)
command.add_command(retry)


@command.command("list")
@dsn_option
@click.option(
    "--status",
    type=click.Choice([*requests.STATUSES, "all"]),
    default="pending",
    show_default=True,
)
@click.option("--user", help="Only this role's requests.")
@click.option("--limit", type=click.IntRange(1, 10**6), default=100, show_default=True)
@json_option
def list_(dsn: str, status: str, user: str | None, limit: int, as_json: bool) -> None:
    """List requests, newest first."""
    statuses = [] if status == "all" else [status]
    with connected(dsn, as_json) as connection:
        found = requests.search(connection, statuses, login=user, limit=limit + 1)
    if as_json:
        print_json([asdict(each) for each in found[:limit]])
    elif found:
        rows = [(r.id, r.state, r.login, when(r.created_at), r.summary()) for r in found[:limit]]
        print_table(["ID", "STATUS", "ROLE", "ASKED", "WORK"], rows)
    else:
        line(f"There are no {' '.join([*statuses, 'requests'])}.")
    if len(found) > limit:
        click.echo("There are more: raise --limit.", err=True)


@command.command()
@dsn_option
@id_argument
@json_option
def show(dsn: str, request_id: str, as_json: bool) -> None:
    """Show a request: who, why, the SQL and the rows."""
    with connected(dsn, as_json) as connection:
        request = _find(connection, request_id)
        contents = requests.contents(connection, request)
    if as_json:
        print_json(asdict(request) | msgspec.to_builtins(contents))
    else:
        print_request(request, contents)


@command.command()
@dsn_option
@id_argument
@note_option
@click.option(
    "--up-to",
    type=row_limit,
    metavar="N",
    help="Allow any rows, up to N for each table and action that the request shows.",
)
@click.option(
    "--batches-up-to",
    type=row_limit,
    metavar="N",
    help="Allow the same statements again and again, with any values, until N rows in all.",
)
@click.option("--any-values", is_flag=True, help="Allow any values in the same rows and columns.")
@json_option
def approve(dsn: str, request_id: str, note: str | None, as_json: bool, **loosening: Any) -> None:
    """Let the work commit once, with the rows and values that its request shows."""
    if sum(map(bool, loosening.values())) > 1:
        raise click.UsageError("Give only one of --any-values, --up-to and --batches-up-to.")
    _decide(dsn, request_id, True, note, as_json, **loosening)


@command.command()
@dsn_option
@id_argument
@note_option
@json_option
def deny(dsn: str, request_id: str, note: str | None, as_json: bool) -> None:
    """Refuse the work until its request expires."""
    _decide(dsn, request_id, False, note, as_json)


def _decide(
    dsn: str, request_id: str, yes: bool, note: str | None, as_json: bool, **loosening: Any
) -> None:
    with connected(dsn, as_json) as connection:
        requests.decide(connection, request_id, yes, note, **loosening)
        request = _find(connection, request_id)
    until = when(request.expires_at)
    if as_json:
        print_json(asdict(request))
    elif request.batches_up_to:
        most = f"{request.batches_up_to:,} rows in all"
        line(f"Approved {request.id}. {request.login} may send batches of {most}, until {until}.")
        if request.applier == "pgguard":
            line("pgguard runs the first batch now, which is the one that the request shows.")
    elif yes and request.applier == "pgguard":
        line(f"Approved {request.id}. pgguard runs it now, as {request.login}.")
    elif yes:
        line(f"Approved {request.id}. It commits when {request.login} resends it, by {until}.")
    else:
        line(f"Denied {request.id}. The same work is refused until {until}.")


def _find(connection: Connection[Any], request_id: str) -> requests.Request:
    request = requests.find(connection, request_id)
    if request is None:
        raise LedgerError(f"there is no request {request_id} in this database")
    return request
