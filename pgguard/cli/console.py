"""`pgguard console`."""

from pathlib import Path
from typing import Any

import click
import uvloop

from pgguard.cli.options import option
from pgguard.cli.policy_output import InputError
from pgguard.console.server import serve
from pgguard.console.settings import SettingError, Settings
from pgguard.policy.file.values import parse_duration
from pgguard.telemetry import logs

FILE = click.Path(dir_okay=False, path_type=Path)


def _address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not host.strip("[]") or not port.isdecimal() or int(port) > 65_535:
        raise ValueError(f"write it as HOST:PORT, such as 127.0.0.1:9434, not {text!r}")
    return host.strip("[]"), int(port)


# Its own variables start with PGGUARD_CONSOLE_, so that it can share an environment with the proxy.
@click.command(context_settings={"auto_envvar_prefix": "PGGUARD_CONSOLE", "show_default": True})
@option(
    "--upstream",
    metavar="URL",
    help="Postgres itself, as a libpq URL with no login. Its database is offered at sign-in.",
)
@click.option("--oidc-issuer", metavar="URL", help="Sign people in through this OpenID provider.")
@click.option("--oidc-client-id", metavar="ID", help="The console's client at that provider.")
@click.option("--oidc-client-secret", type=FILE, help="A file that holds that client's secret.")
@click.option("--dsn", metavar="DSN", help="The approver's login under which those people work.")
@click.option("--listen", default="127.0.0.1:9434", type=_address, metavar="HOST:PORT")
@click.option(
    "--url",
    metavar="URL",
    help="Where people reach it, if that is under a path or behind an ingress.",
)
@click.option("--tls-cert", type=FILE, help="The certificate shown to browsers, in PEM.")
@click.option("--tls-key", type=FILE, help="Its private key, in PEM.")
@click.option(
    "--allow-plaintext-clients",
    is_flag=True,
    help="Listen beyond loopback without TLS, as behind an ingress that ends it.",
)
@click.option(
    "--idle-timeout",
    default="1h",
    type=parse_duration,
    metavar="DURATION",
    help="Sign a person out after this long without a click.",
)
@option("--log-format", default="json", type=click.Choice(["json", "text"]))
def command(listen: tuple[str, int], log_format: str, **flags: Any) -> None:
    """Serve the web console, where approvers decide requests, undo changes and stop agents."""
    settings = Settings(host=listen[0], port=listen[1], **flags)
    if (settings.tls_cert is None) != (settings.tls_key is None):
        raise click.UsageError("--tls-cert and --tls-key go together")
    logs.configure("info", log_format)
    try:
        uvloop.run(serve(settings))
    except SettingError as error:
        raise InputError(str(error)) from None
    finally:
        logs.flush()
