"""The `pgguard` command."""

from importlib import import_module

import click

from pgguard import __version__

COMMANDS = (
    "agents",
    "approvals",
    "approvers",
    "audit",
    "console",
    "demo",
    "doctor",
    "init",
    "journal",
    "ledger",
    "mcp",
    "policy",
    "restore",
    "run",
    "serve",
    "token",
    "undo",
)


class LazyCommands(click.Group):
    """Imports only the command that is asked for, so that each starts quickly."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = import_module(f"pgguard.cli.{cmd_name}").command
        return command


def build() -> str:
    source = import_module("pgguard.session.machine").__file__ or ""
    return "uncompiled" if source.endswith(".py") else "compiled"


def show_version(context: click.Context, _: click.Parameter, asked: bool) -> None:
    if asked:
        click.echo(f"pgguard {__version__} ({build()})")
        context.exit()


@click.group(cls=LazyCommands, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=show_version,
    help="Show the version, and whether the hot modules are compiled.",
)
def main() -> None:
    """A Postgres proxy that holds AI agents to transaction discipline."""
