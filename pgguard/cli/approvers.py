"""`pgguard approvers`."""

from dataclasses import asdict

import click

from pgguard.approvals import approvers, people
from pgguard.cli.approver_io import connected, line, print_json, print_table, when
from pgguard.cli.options import option
from pgguard.cli.policy_output import json_option

dsn_option = option("--dsn", required=True, help="The database, directly, as the ledger's owner.")


email_option = click.option("--email", help="A person who signs in to the console by OpenID.")
group_option = click.option("--group", help="A group of such people, as their provider names it.")


@click.group()
def command() -> None:
    """Name the roles and people who may decide requests, undo work and stop agents."""


def _one_of(
    role: str | None, email: str | None, group: str | None
) -> tuple[people.Kind | None, str]:
    """The kind is None for a role."""
    names: dict[people.Kind | None, str | None] = {None: role, "email": email, "group": group}
    given = [(kind, name) for kind, name in names.items() if name is not None]
    if len(given) != 1:
        raise click.UsageError("give one of ROLE, --email and --group")
    return given[0]


@command.command()
@dsn_option
@email_option
@group_option
@click.argument("role", required=False)
def add(dsn: str, role: str | None, email: str | None, group: str | None) -> None:
    """Let a role decide, and every role that inherits from it. No agent may use such a role."""
    kind, name = _one_of(role, email, group)
    with connected(dsn) as connection:
        is_new = people.add(connection, kind, name) if kind else approvers.add(connection, name)
        now = "now" if is_new else "already"
        line(f"{name} is {now} an approver in database {connection.info.dbname}.")


@command.command()
@dsn_option
@email_option
@group_option
@click.argument("role", required=False)
def remove(dsn: str, role: str | None, email: str | None, group: str | None) -> None:
    """Take a role, a person or a group off the list. What it has decided stands."""
    kind, name = _one_of(role, email, group)
    with connected(dsn) as connection:
        if kind:
            people.remove(connection, kind, name)
        else:
            approvers.remove(connection, name)
        line(f"Removed {name} from the approvers of database {connection.info.dbname}.")


@command.command("list")
@dsn_option
@json_option
def list_(dsn: str, as_json: bool) -> None:
    """Show the list. Superusers may decide without being on it."""
    with connected(dsn, as_json) as connection:
        roles, others = approvers.listed(connection), people.listed(connection)
    if as_json:
        print_json([*({"kind": "role", **asdict(each)} for each in roles), *map(asdict, others)])
        return
    if roles:
        rows = [(each.name, each.added_by, when(each.added_at)) for each in roles]
        print_table(["ROLE", "ADDED BY", "ADDED"], rows)
    else:
        line("Only superusers may decide. Name a role with: pgguard approvers add ROLE")
    if others:
        rows = [(f"{each.kind} {each.name}", each.added_by, when(each.added_at)) for each in others]
        print_table(["SINGLE SIGN-ON", "ADDED BY", "ADDED"], rows)
