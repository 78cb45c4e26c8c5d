"""`pgguard mcp`. An MCP client waits for it to start, so it imports only what its flags need."""

import gc
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Final

import click
from click.core import ParameterSource

from pgguard.cli.options import option
from pgguard.mcp.own_proxy import OwnProxy, split_dsn
from pgguard.policy.file.shipped import shipped_path
from pgguard.policy.file.values import parse_duration
from pgguard.wire import conninfo

BAD_USAGE: Final = 2
FILE: Final = click.Path(dir_okay=False, path_type=Path)


@click.command()
@option("--dsn", help="The agent's login, through an enforcing pgguard proxy.")
@option("--upstream", metavar="DSN", help="Or its login to Postgres, behind a proxy of its own.")
@option("--policy", type=FILE, help="That proxy's policy.  [default: read-only]")
@click.option(
    "--timeout",
    type=parse_duration,
    default="5m",
    metavar="DURATION",
    help="How long one call's transaction may take.",
)
def command(dsn: str | None, upstream: str | None, policy: Path | None, timeout: float) -> None:
    """Serve the database to a model as MCP tools, on standard input and output."""
    if find_spec("mcp") is None:
        raise click.UsageError("this command needs the extra: pip install 'pgguard[mcp]'")
    if _is_flag("dsn") != _is_flag("upstream"):  # a flag wins over the other's variable
        dsn, upstream = (dsn, None) if _is_flag("dsn") else (None, upstream)
    if (dsn is None) == (upstream is None):
        raise click.UsageError("give either --dsn or --upstream")
    if dsn is not None and _is_flag("policy"):
        raise click.UsageError("--policy goes with --upstream: the proxy of --dsn has its own")

    limits = "{}"
    try:
        if upstream is not None:
            dsn, limits = _start_proxy(upstream, policy or shipped_path("analyst"))
        conninfo.parse(dsn or "", "postgresql://USER@HOST:PORT/DATABASE")
    except ValueError as error:
        raise click.BadParameter(
            str(error), param_hint="--upstream" if upstream else "--dsn"
        ) from None

    gc.disable()  # the imports make no garbage, and looking for it slows them
    from pgguard.client.client import Client
    from pgguard.mcp.server import serve_stdio
    from pgguard.mcp.tools import Tools

    gc.freeze()
    gc.enable()
    serve_stdio(lambda: Tools(Client(dsn or "", timeout=timeout, name="pgguard mcp"), limits))


def _is_flag(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) is ParameterSource.COMMANDLINE


def _start_proxy(upstream: str, policy: Path) -> tuple[str, str]:
    """The DSN through it, and the login's limits. It starts while this process imports the rest."""
    url, login = split_dsn(upstream)
    proxy = OwnProxy(url, policy, lambda: os._exit(BAD_USAGE))  # it has printed the cause

    from pgguard.policy.decide.limits import limits_of
    from pgguard.policy.file.loading import PolicyError, load

    try:
        profile = load(policy).match(login["user"], login.get("dbname", login["user"]))
    except PolicyError as error:
        raise click.BadParameter(str(error), param_hint="--policy") from None
    if profile is None or profile.mode != "enforce":
        message = f"{policy} has no enforcing profile for the role {login['user']}"
        raise click.BadParameter(message, param_hint="--policy")
    return proxy.dsn_for(login), limits_of(profile)
