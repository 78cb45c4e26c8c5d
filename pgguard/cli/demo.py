"""`pgguard demo`."""

import signal

import click

from pgguard.cli.options import option
from pgguard.demo.processes import LaunchError
from pgguard.demo.show import run_demo


@click.command()
@option("--keep", is_flag=True, help="Leave it all running, with the console, until Ctrl-C.")
def command(keep: bool) -> None:
    """Play an agent's mistakes on a throwaway Postgres, with and without pgguard."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        sound = run_demo(keep)
    except (LaunchError, TimeoutError) as error:
        raise click.ClickException(str(error)) from None
    if not sound:
        raise click.ClickException("pgguard did not stop every incident")
