"""`pgguard approvals apply` and `pgguard approvals retry`."""

import json
import signal
import sys
from contextlib import suppress
from dataclasses import asdict
from typing import Final

import click
import psycopg
from psycopg.conninfo import conninfo_to_dict

from pgguard.approvals import requests
from pgguard.approvals.text import one_line
from pgguard.cli.approver_io import connected, dsn_option, line, print_json
from pgguard.cli.policy_output import json_option
from pgguard.client import replay
from pgguard.client.answers import Outcome
from pgguard.client.client import LEDGER_PATIENCE, Client
from pgguard.client.connection import UnguardedError
from pgguard.client.replay import StoredRequest, UnreplayableError
from pgguard.policy.file.values import parse_duration

UNKNOWN: Final = 4  # as for `pgguard run`
id_argument = click.argument("request_id", metavar="ID")


# No variable gives this DSN: PGGUARD_DSN is the approver's, under which no agent's SQL may run.
@click.command()
@click.option("--dsn", required=True, help="The agent's own login, through an enforcing proxy.")
@click.option(
    "--timeout",
    type=parse_duration,
    default="1h",
    metavar="DURATION",
    help="How long the transaction may take.",
)
@id_argument
@json_option
def apply(dsn: str, timeout: float, request_id: str, as_json: bool) -> None:
    """Run approved work now, as the agent that asked for it. It commits at most once.

    \b
    Exit status:
      0  committed, now or before
      1  failed, or not approved: nothing was kept
      2  bad usage
      4  unknown: run the same command again
    """
    try:
        conninfo_to_dict(dsn)
        report = _apply(dsn, timeout, request_id)
    except UnguardedError as error:
        raise click.BadParameter(str(error), param_hint="--dsn") from None
    except psycopg.Error as error:
        if error.sqlstate is None and isinstance(error, psycopg.ProgrammingError):
            raise click.BadParameter("it is not a connection string", param_hint="--dsn") from None
        report = {"outcome": "not_applied", "error": str(error).strip()}
    if as_json:
        click.echo(json.dumps({"id": request_id, **report}, indent=2))
    elif "error" in report:
        click.echo(one_line(f"Error: {request_id}: {report['error']}"), err=True)
    else:
        verb = "Applied" if report["outcome"] == "committed" else "Already applied:"
        line(f"{verb} {request_id}, with the receipt {report['receipt_id']}.")
    sys.exit(UNKNOWN if report["outcome"] == "unknown" else int("error" in report))


def _apply(dsn: str, timeout: float, request: str) -> dict[str, str | None]:
    reader = Client(dsn, timeout=LEDGER_PATIENCE, name="pgguard approvals apply")
    stored = _read(reader, request)
    if stored is None:
        problem = "this login made no such request. --dsn must be the login of the agent that asked"
        return {"outcome": "not_applied", "error": problem}
    if stored.receipt:
        return {"outcome": "already_applied", "receipt_id": stored.receipt}
    if stored.status not in ("approved", "failed") or not stored.is_open:
        state = stored.status if stored.status != "failed" else "expired or replaced"
        return {"outcome": "not_applied", "error": f"it is {state}, and only approved work is run"}
    try:
        job = replay.job_of(request, stored)
    except UnreplayableError as error:
        problem = f"it cannot be replayed, because {error}. The agent must run its job again"
        return {"outcome": "not_applied", "error": problem}

    client = Client(dsn, timeout=timeout, application_name=stored.application)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: client.interrupt())
    tried = replay.run(client, job)
    if tried.answer.outcome is Outcome.UNKNOWN:
        return {"outcome": "unknown", "error": "it may have committed. Run this command again"}
    receipt = tried.answer.receipt.id if tried.answer.receipt and not tried.cause else None
    with suppress(psycopg.Error):
        if not tried.may_pass:
            with reader.connect() as connection:
                replay.finish(connection, request, tried.cause)
        receipt = receipt or (_read(reader, request) or stored).receipt
    if tried.cause and not receipt:
        return {"outcome": "not_applied" if tried.may_pass else "failed", "error": tried.cause}
    return {"outcome": "already_applied" if tried.cause else "committed", "receipt_id": receipt}


def _read(client: Client, request: str) -> StoredRequest | None:
    with client.connect() as connection:
        connection.require_proxy()
        return replay.read_request(connection, request)


@click.command()
@dsn_option
@id_argument
@json_option
def retry(dsn: str, request_id: str, as_json: bool) -> None:
    """Have work that failed tried again, under the same approval."""
    with connected(dsn, as_json) as connection:
        requests.retry(connection, request_id)
        [request] = filter(None, [requests.find(connection, request_id)])
    if as_json:
        print_json(asdict(request))
    elif request.applier == "pgguard":
        line(f"pgguard will run {request.id} again.")
    else:
        line(f"{request.id} is approved again. It commits when {request.login} resends it.")
