"""The one way to open a psycopg connection, so that a DSN means the same to every command."""

import os
import ssl
from typing import Any, Final

import psycopg
from psycopg.conninfo import conninfo_to_dict

from pgguard.wire.conninfo import VARIABLES
from pgguard.wire.roots import verifying_context

CONNECT_SECONDS: Final = 10
_VARIABLES: Final = VARIABLES | {"host": "PGHOST", "hostaddr": "PGHOSTADDR", "service": "PGSERVICE"}


def connect(dsn: str, **options: Any) -> psycopg.Connection[Any]:
    """Takes what `psycopg.connect` takes. Raises psycopg.Error."""
    return psycopg.connect(dsn, **_arguments(dsn, options))


async def connect_async(dsn: str, **options: Any) -> psycopg.AsyncConnection[Any]:
    return await psycopg.AsyncConnection.connect(dsn, **_arguments(dsn, options))


def _arguments(dsn: str, options: dict[str, Any]) -> dict[str, Any]:
    given = {name: os.environ[each] for name, each in _VARIABLES.items() if os.environ.get(each)}
    given |= {name: str(value) for name, value in conninfo_to_dict(dsn).items()}
    # Nothing is prepared, since the DSN may name a pooler.
    ours: dict[str, Any] = {"client_encoding": "UTF8", "prepare_threshold": None}
    if "connect_timeout" not in given:
        ours["connect_timeout"] = CONNECT_SECONDS
    if "service" not in given and _may_use_tls(given):  # only libpq knows what a service sets
        ours |= _trust_as_the_proxy_does(given)
    return ours | options


def _may_use_tls(given: dict[str, str]) -> bool:
    hosts = (given.get("hostaddr") or given.get("host", "")).split(",")
    is_local = all(host[:1] in ("", "/", "@") for host in hosts)
    return given.get("sslmode") != "disable" and not is_local


def _trust_as_the_proxy_does(given: dict[str, str]) -> dict[str, str]:
    """libpq passes over a file that it cannot use, and over any list beside the system's roots."""
    is_system = given.get("sslrootcert") == "system"
    has_list = bool(given.get("sslcrl") or given.get("sslcrldir"))
    mode = given.get("sslmode", "verify-full" if is_system else "prefer")
    if has_list or (given.get("sslrootcert") and not is_system):
        try:
            verifying_context(given | {"sslmode": mode})
        except ValueError as error:
            raise psycopg.OperationalError(str(error)) from None
    if is_system and has_list and mode == "verify-full":
        if not (roots := ssl.get_default_verify_paths().cafile):
            raise psycopg.OperationalError("a revocation list needs sslrootcert to name a file")
        return {"sslrootcert": roots, "sslmode": mode}
    return {}


def _share_system_roots() -> None:
    """psycopg's wheel brings an OpenSSL of its own, which looks for the roots of
    `sslrootcert=system` in a folder that no system has. This sends it where Python's looks.
    """
    paths = ssl.get_default_verify_paths()
    for variable, path in ("SSL_CERT_FILE", paths.cafile), ("SSL_CERT_DIR", paths.capath):
        if path:
            os.environ.setdefault(variable, path)


# On import, because it is not safe to set a variable once other threads may be reading one.
_share_system_roots()
