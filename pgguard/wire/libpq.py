"""The one way to open a psycopg connection, so that a DSN means the same to every command."""

import os
import ssl
from typing import Any, Final

import psycopg
from psycopg.conninfo import conninfo_to_dict

CONNECT_SECONDS: Final = 10


def connect(dsn: str, **options: Any) -> psycopg.Connection[Any]:
    """Takes what `psycopg.connect` takes. Raises psycopg.Error."""
    return psycopg.connect(dsn, **_arguments(dsn, options))


async def connect_async(dsn: str, **options: Any) -> psycopg.AsyncConnection[Any]:
    return await psycopg.AsyncConnection.connect(dsn, **_arguments(dsn, options))


def _arguments(dsn: str, options: dict[str, Any]) -> dict[str, Any]:
    # Nothing is prepared, since the DSN may name a pooler.
    ours: dict[str, Any] = {"client_encoding": "UTF8", "prepare_threshold": None}
    if "connect_timeout" not in conninfo_to_dict(dsn) and not os.environ.get("PGCONNECT_TIMEOUT"):
        ours["connect_timeout"] = CONNECT_SECONDS
    return ours | options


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
