"""`pgguard mcp`. An MCP client waits for it to start, so it imports only what its flags need."""

import gc
import ipaddress
import os
import socket
import ssl
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Final
from urllib.parse import urlsplit

import click
from click.core import ParameterSource

from pgguard.cli.options import option
from pgguard.mcp.own_proxy import OwnProxy, split_dsn
from pgguard.policy.file.shipped import shipped_path
from pgguard.policy.file.values import parse_duration
from pgguard.wire import conninfo

BAD_USAGE: Final = 2
FILE: Final = click.Path(dir_okay=False, path_type=Path)


@dataclass(frozen=True)
class Http:
    """The flags that go with --listen."""

    listen: str | None
    tls_cert: Path | None
    tls_key: Path | None
    allow_plaintext_clients: bool
    url: str | None
    issuer_url: str | None


# Its own variables start with PGGUARD_MCP_, so that it can share an environment with the proxy.
@click.command(context_settings={"auto_envvar_prefix": "PGGUARD_MCP", "show_default": True})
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
@click.option(
    "--listen", metavar="HOST:PORT", help="Serve HTTP, and log in with each caller's bearer token."
)
@click.option("--tls-cert", type=FILE, help="The certificate shown to callers, in PEM.")
@click.option("--tls-key", type=FILE, help="Its private key, in PEM.")
@click.option(
    "--allow-plaintext-clients",
    is_flag=True,
    help="Listen beyond loopback without TLS, as behind an ingress that ends it.",
)
@click.option("--url", metavar="URL", help="Where callers reach /mcp, for OAuth discovery.")
@click.option("--issuer-url", metavar="URL", help="Where they get a token, for OAuth discovery.")
def command(
    dsn: str | None, upstream: str | None, policy: Path | None, timeout: float, **flags: Any
) -> None:
    """Serve the database to a model as MCP tools, on standard input and output or over HTTP."""
    if find_spec("mcp") is None:
        raise click.UsageError("this command needs the extra: pip install 'pgguard[mcp]'")
    if _is_flag("dsn") != _is_flag("upstream"):  # a flag wins over the other's variable
        dsn, upstream = (dsn, None) if _is_flag("dsn") else (None, upstream)
    if (dsn is None) == (upstream is None):
        raise click.UsageError("give either --dsn or --upstream")
    if dsn is not None and _is_flag("policy"):
        raise click.UsageError("--policy goes with --upstream: the proxy of --dsn has its own")
    http = Http(**flags)
    if http.listen is None and any(flags.values()):
        raise click.UsageError("the flags for TLS and discovery go with --listen")
    if http.listen is not None and dsn is None:
        raise click.UsageError("--listen needs --dsn, of a proxy that takes tokens")

    try:
        if upstream is not None:
            dsn = _start_proxy(upstream, policy or shipped_path("analyst"))
        login = conninfo.parse(dsn or "", "postgresql://USER@HOST:PORT/DATABASE")
    except ValueError as error:
        hint = "--dsn" if upstream is None else "--upstream"
        raise click.BadParameter(str(error), param_hint=hint) from None
    if http.listen is None:
        _serve_stdio(dsn or "", timeout)
    elif "password" in login:
        raise click.UsageError("with --listen, leave the password out of --dsn: callers bring one")
    else:
        _serve_http(dsn or "", timeout, http)


def _is_flag(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) is ParameterSource.COMMANDLINE


def _start_proxy(upstream: str, policy: Path) -> str:
    """The DSN through it. It starts while this process imports the rest."""
    url, login = split_dsn(upstream)
    proxy = OwnProxy(url, policy, lambda: os._exit(BAD_USAGE))  # it has printed the cause

    from pgguard.policy.file.loading import PolicyError, load

    try:
        profile = load(policy).match(login["user"], login.get("dbname", login["user"]))
    except PolicyError as error:
        raise click.BadParameter(str(error), param_hint="--policy") from None
    if profile is None or profile.mode != "enforce":
        message = f"{policy} has no enforcing profile for the role {login['user']}"
        raise click.BadParameter(message, param_hint="--policy")
    return proxy.dsn_for(login)


def _serve_stdio(dsn: str, timeout: float) -> None:
    gc.disable()  # the imports make no garbage, and looking for it slows them
    from pgguard.client.client import Client
    from pgguard.mcp.server import serve_stdio
    from pgguard.mcp.tools import Tools

    gc.freeze()
    gc.enable()
    serve_stdio(lambda: Tools(Client(dsn, timeout=timeout, name="pgguard mcp")))


def _serve_http(dsn: str, timeout: float, http: Http) -> None:
    tls = _certificate(http)
    if (http.url is None) != (http.issuer_url is None):
        raise click.UsageError("--url and --issuer-url go together")
    for url in http.url, http.issuer_url:
        if url and not (url.startswith(("http://", "https://")) and urlsplit(url).hostname):
            raise click.UsageError(f"write {url!r} as https://HOST/PATH")
    listener = _listen(http.listen or "", bool(tls) or http.allow_plaintext_clients)

    from pgguard.client.client import Client
    from pgguard.mcp.http import PATH, Discovery, serve_http
    from pgguard.mcp.tools import Tools

    def tools_for(token: str) -> Tools:
        # A login that asks for no token, as under trust, must not pass for one that took it.
        login = {"password": token, "require_auth": "password"}
        return Tools(Client(dsn, timeout=timeout, name="pgguard mcp", **login))

    host, port = listener.getsockname()[:2]
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    click.echo(f"Listening on http{'s' * bool(tls)}://{address}{PATH}", err=True)
    discovery = Discovery(http.url, http.issuer_url) if http.url and http.issuer_url else None
    serve_http(listener, tools_for, tls, discovery)


def _certificate(http: Http) -> tuple[Path, Path] | None:
    if http.tls_cert is None and http.tls_key is None:
        return None
    if http.tls_cert is None or http.tls_key is None:
        raise click.UsageError("--tls-cert and --tls-key go together")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(http.tls_cert, http.tls_key, "")
    except OSError as error:
        raise click.UsageError(
            f"cannot load {http.tls_cert} with {http.tls_key} (both must be PEM, and the key"
            f" unencrypted): {error}"
        ) from None
    return http.tls_cert, http.tls_key


def _listen(address: str, may_be_remote: bool) -> socket.socket:
    host, _, port = address.rpartition(":")
    if not (host := host.strip("[]")) or not port.isdecimal() or int(port) > 65_535:
        raise click.UsageError(f"write --listen as HOST:PORT, not {address!r}")
    try:
        family, _, _, _, place = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (may_be_remote or ipaddress.ip_address(place[0]).is_loopback):
            raise click.UsageError(
                f"tokens would reach {host} unencrypted: give --tls-cert and --tls-key, or"
                " --allow-plaintext-clients if something in front ends TLS"
            )
        return socket.create_server(place, family=family)
    except (OSError, UnicodeError) as error:
        raise click.UsageError(f"cannot listen on {address}: {error}") from None
