"""`pgguard approvers`."""

from dataclasses import asdict

import click

from pgguard.approvals import approvers
from pgguard.cli.approver_io import connected, line, print_json, print_table, when
from pgguard.cli.options import option
from pgguard.cli.policy_output import json_option

dsn_option = option("--dsn", required=True, help="The database, directly, as the ledger's owner.")


@click.group()
def command() -> None:
    """Name the Postgres roles that may decide requests, undo work and stop agents."""


@command.command()
@dsn_option
@click.argument("role")
def add(dsn: str, role: str) -> None:
    """Let a role decide, and every role that inherits from it. No agent may use such a role."""
    with connected(dsn) as connection:
        now = "now" if approvers.add(connection, role) else "already"
        line(f"{role} is {now} an approver in database {connection.info.dbname}.")


@command.command()
@dsn_option
@click.argument("role")
def remove(dsn: str, role: str) -> None:
    """Take a role off the list. What it has decided stands."""
    with connected(dsn) as connection:
        approvers.remove(connection, role)
        line(f"Removed {role} from the approvers of database {connection.info.dbname}.")


@command.command("list")
@dsn_option
@json_option
def list_(dsn: str, as_json: bool) -> None:
    """Show the list. Superusers may decide without being on it."""
    with connected(dsn, as_json) as connection:
        found = approvers.listed(connection)
    if as_json:
        print_json([asdict(each) for each in found])
    elif found:
        rows = [(each.name, each.added_by, when(each.added_at)) for each in found]
        print_table(["ROLE", "ADDED BY", "ADDED"], rows)
    else:
        line("Only superusers may decide. Name a role with: pgguard approvers add ROLE")
