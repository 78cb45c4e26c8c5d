"""`pgguard serve`."""

import math
import sys
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click
import uvloop

from pgguard.cli.options import option
from pgguard.policy.file.loading import PolicyError
from pgguard.proxy.probes import parse_login
from pgguard.proxy.server import Proxy
from pgguard.proxy.settings import Address, SettingError, Settings
from pgguard.proxy.upstream import Upstream
from pgguard.telemetry import logs
from pgguard.telemetry.approvals import parse_ledger
from pgguard.telemetry.chain import read_key
from pgguard.telemetry.webhook import parse_url, read_signing_key
from pgguard.wire.conninfo import check_host

FILE = click.Path(dir_okay=False, path_type=Path)
BAD_USAGE = 2


def _address(text: str) -> Address:
    host, _, port = text.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65_535:
        raise ValueError(f"write it as HOST:PORT, such as 127.0.0.1:6433, not {text!r}")
    check_host(host)
    return Address(host.strip("[]"), int(port))


def _web_url(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("write it as https://HOST:PORT")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("leave out any login, query and fragment: the status page shows it")
    return text.rstrip("/")


class Seconds(click.FloatRange):
    def __init__(self, *, positive: bool = False) -> None:
        super().__init__(0, 86_400, min_open=positive)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        seconds = super().convert(value, param, ctx)
        if math.isnan(seconds):  # it passes every range
            self.fail("nan is not a number of seconds.", param, ctx)
        return seconds


@click.command("serve")
@option(
    "--upstream",
    required=True,
    type=Upstream,
    metavar="URL",
    help="The server, as postgresql://HOST:PORT. Several hosts, sslmode, sslrootcert and "
    "target_session_attrs are as in libpq.",
)
@option(
    "--probe-dsn",
    type=parse_login,
    metavar="DSN",
    help="A login with no privileges, as 'user=NAME', with which to tell a primary from a standby "
    "and to show who waits for whose locks.",
)
@option(
    "--listen", default="127.0.0.1:6433", type=_address, metavar="HOST:PORT", help="For clients."
)
@option(
    "--metrics",
    default="127.0.0.1:9433",
    type=_address,
    metavar="HOST:PORT",
    help="For metrics, health checks and the status page.",
)
@option("--policy", type=FILE, help="The policy file. Without one, the defaults apply to all.")
@option("--passfile", type=FILE, help="libpq's password file, for the logins that pgguard makes.")
@option("--audit-log", metavar="FILE", help="Append a line for each attempt; - is standard output.")
@option(
    "--audit-key", type=read_key, metavar="FILE", help="Chain its lines with a hash under this key."
)
@option("--audit-required", is_flag=True, help="Refuse writes while it cannot be written.")
@option("--console-url", type=_web_url, metavar="URL", help="Where people reach pgguard console.")
@option("--webhook", type=parse_url, metavar="URL", help="Announce each request for approval here.")
@option("--webhook-key", type=read_signing_key, metavar="FILE", help="Sign under this key.")
@option(
    "--approvals-dsn",
    type=parse_ledger,
    multiple=True,
    metavar="URL",
    help="A pg_monitor login with which to count a database's waiting requests. Repeatable.",
)
@option("--tls-cert", type=FILE, help="The certificate shown to clients, in PEM.")
@option("--tls-key", type=FILE, help="Its private key, in PEM.")
@option("--allow-plaintext-clients", is_flag=True, help="Admit clients without TLS even so.")
@option(
    "--allow-passwordless-clients",
    is_flag=True,
    help="Admit remote clients whom Postgres asks for no password.",
)
@option("--max-sessions", default=2000, type=click.IntRange(1), help="Logged-in sessions at once.")
@option(
    "--login-timeout",
    default=30,
    type=Seconds(positive=True),
    metavar="SECONDS",
    help="Time allowed for a login.",
)
@option(
    "--drain-delay",
    default=0,
    type=Seconds(),
    metavar="SECONDS",
    help="After SIGTERM, how long to keep accepting while /readyz fails.",
)
@option(
    "--drain-grace",
    default=25,
    type=Seconds(),
    metavar="SECONDS",
    help="Then, how long open transactions have to finish.",
)
@option("--reuse-port", is_flag=True, help="Share both ports with a replacement process.")
@option("--log-level", default="info", type=click.Choice(["debug", "info", "warning", "error"]))
@option("--log-format", default="json", type=click.Choice(["json", "text"]))
def command(log_level: str, log_format: str, **flags: Any) -> None:
    """Run the proxy. SIGHUP reloads its files, and SIGTERM drains it."""
    settings = Settings(**flags)
    if (settings.tls_cert is None) != (settings.tls_key is None):
        raise click.UsageError("--tls-cert and --tls-key go together")
    if settings.audit_log is None and (settings.audit_key or settings.audit_required):
        flag = "--audit-key" if settings.audit_key else "--audit-required"
        raise click.UsageError(f"{flag} needs --audit-log")
    if settings.webhook_key and settings.webhook is None:
        raise click.UsageError("--webhook-key needs --webhook")
    logs.configure(log_level, log_format)
    try:
        uvloop.run(_serve(settings))
    except (PolicyError, SettingError) as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(BAD_USAGE)
    finally:
        logs.flush()


async def _serve(settings: Settings) -> None:
    await Proxy(settings).run()
