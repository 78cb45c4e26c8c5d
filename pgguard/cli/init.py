"""`pgguard init`."""

import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Final
from urllib.parse import quote, urlencode

import click

from pgguard.cli.doctor import print_findings
from pgguard.cli.ledger import connected
from pgguard.cli.options import option
from pgguard.cli.text import printable
from pgguard.init.plan import Caveat, Change, Item, Obstacle, Site
from pgguard.init.site import examine_agent, open_site
from pgguard.init.steps import plan_for
from pgguard.policy.file.loading import PolicyError
from pgguard.wire.conninfo import VARIABLES

PROXY: Final = "127.0.0.1:6433"


@click.command(context_settings={"show_default": True})
@option("--dsn", required=True, help="The database, directly, as a role that no agent can use.")
@click.option("--agent", required=True, metavar="ROLE", help="The role that the agent logs in as.")
@click.option("--approver", required=True, metavar="ROLE", help="A person's role, or a group.")
@click.option(
    "--policy",
    "shipped",
    type=click.Choice(["writer", "analyst", "migrations"]),
    default="writer",
    help="The shipped policy to start from.",
)
@click.option(
    "--dir",
    "folder",
    type=click.Path(file_okay=False, path_type=Path),
    default=".",
    help="Where policy.toml goes.",
)
@click.option("--print", "only_print", is_flag=True, help="Print the SQL, and change nothing.")
@click.option("--yes", is_flag=True, help="Carry out the plan.")
def command(
    dsn: str, agent: str, approver: str, shipped: str, folder: Path, only_print: bool, yes: bool
) -> None:
    """Set a database up for a guarded agent: the ledger, the journal, an approver and a policy.

    Without --yes it only shows its plan. It needs no superuser, and is safe to repeat. Exits 1 if
    something stops it, or a part is left undone.
    """
    if only_print and yes:
        raise click.UsageError("--print changes nothing, so it does not go with --yes")
    with connected(dsn) as connection:
        try:
            site = open_site(connection, agent, approver, shipped, folder)
        except PolicyError as error:
            raise click.ClickException(f"nothing was changed.\n{error}") from None
        plan = plan_for(site)
        if obstacles := [each.text for each in plan if isinstance(each, Obstacle)]:
            lines = ["nothing was changed.", *[f"- {printable(each)}" for each in obstacles]]
            raise click.ClickException("\n".join(lines))
        if only_print:
            _print_script(site, plan)
        elif yes:
            _carry_out(site, plan)
        else:
            changes = [each.summary for each in plan if isinstance(each, Change)]
            _list("Plan:", changes)
            _list("Notes:", [each.text for each in plan if isinstance(each, Caveat)])
            click.echo("Nothing was changed: add --yes to do it." if changes else "Nothing to do.")


def _print_script(site: Site, plan: Sequence[Item]) -> None:
    with site.connection.transaction(force_rollback=True):
        for item in plan:
            if isinstance(item, Change):
                if statements := list(item.script()):
                    click.echo(f"-- {printable(item.summary)}")
                    click.echo("".join(map(_terminated, statements)))
            else:
                click.echo(f"-- {printable(item.text)}")
    if site.policy_addition:
        click.echo(printable(f"-- Then run init with --yes, which writes {site.policy_file}."))


def _terminated(statement: str) -> str:
    statement = statement.strip().removesuffix(";")
    return statement + ("\n;\n" if "--" in statement.rpartition("\n")[2] else ";\n")


def _carry_out(site: Site, plan: Sequence[Item]) -> None:
    remarks = [each for each in plan if not isinstance(each, Change)]
    changes = [each for each in plan if isinstance(each, Change)]
    click.echo("Carrying out the plan:" if changes else "Nothing to do.")
    for change in changes:
        click.echo(f"- {printable(change.summary)}")
        try:
            remarks += change.make()
        except OSError as error:
            raise click.ClickException(f"{error.filename}: {error.strerror}") from None
    undone = [each.text for each in remarks if isinstance(each, Obstacle)]
    click.echo("Done.\n" if changes and not undone else "")
    _list("Notes:", [each.text for each in remarks if isinstance(each, Caveat)])
    click.echo(printable(f"What {site.agent} can do that the policy cannot stop:"))
    print_findings(examine_agent(site))
    click.echo()
    if undone:
        _list("Left undone, until you run this again:", undone)
        raise SystemExit(1)
    click.echo("Next:")
    for purpose, words in _next_commands(site):
        click.echo(printable(f"  {shlex.join(['pgguard', *words])}  # {purpose}"))


def _next_commands(site: Site) -> Iterable[tuple[str, list[str]]]:
    info = site.connection.info
    host = f"[{info.host}]" if ":" in info.host else quote(info.host, safe="")
    server, database = f"{host}:{info.port}", quote(info.dbname, safe="")
    options = {name: value for name, value in info.get_parameters().items() if name in VARIABLES}
    options.pop("connect_timeout", None)
    query = f"?{urlencode(options, quote_via=quote, safe='/')}" if options else ""
    agent, approver = quote(site.agent, safe=""), quote(site.approver, safe="")
    policy = ["--policy", str(site.policy_file)]

    def direct(user: str) -> list[str]:
        return ["--dsn", f"postgresql://{user}@{server}/{database}{query}"]

    yield (
        "the proxy; with --passfile it applies approved work",
        ["serve", "--upstream", f"postgresql://{server}{query}", *policy],
    )
    yield "for an MCP client", ["mcp", "--dsn", f"postgresql://{agent}@{PROXY}/{database}"]
    yield "what is waiting", ["approvals", "list", *direct(approver)]
    yield "every check", ["doctor", *direct(agent), *policy]


def _list(heading: str, lines: Sequence[str]) -> None:
    if lines:
        click.echo("\n".join([heading, *[f"- {printable(line)}" for line in lines], ""]))
