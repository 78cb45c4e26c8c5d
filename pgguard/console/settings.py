"""How one console is set up."""

import ssl
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import psycopg
from psycopg.conninfo import conninfo_to_dict

from pgguard.console.paths import VALID_PREFIX


class SettingError(Exception):
    """The console cannot start with what it was given."""


@dataclass(frozen=True)
class Settings:
    upstream: str  # a libpq URL with no login. Its database, if any, is the one offered at sign-in.
    host: str = "127.0.0.1"
    port: int = 9434
    tls_cert: Path | None = None
    tls_key: Path | None = None
    allow_plaintext_clients: bool = False
    idle_timeout: float = 3600
    url: str | None = None  # where people reach it

    def prefix(self) -> str:
        if not self.url:
            return ""
        with suppress(ValueError):
            parts = urlsplit(self.url)
            prefix = parts.path.rstrip("/")
            if parts.scheme in ("http", "https") and VALID_PREFIX.fullmatch(prefix):
                return prefix
        raise SettingError(
            "write --url as https://HOST/PATH, with only letters, digits and . _ ~ - in its path"
        )

    def server(self) -> dict[str, str]:
        """Its errors never quote the URL, which might hold a password."""
        try:
            options = {name: str(value) for name, value in conninfo_to_dict(self.upstream).items()}
        except psycopg.ProgrammingError:
            options = {}
        if "host" not in options:
            raise SettingError("write --upstream as postgresql://HOST:PORT/DATABASE")
        if options.keys() & {"user", "password", "passfile"}:
            raise SettingError("leave the login out of --upstream: each person brings their own")
        return options

    def load_certificate(self, context: ssl.SSLContext | None = None) -> ssl.SSLContext | None:
        if self.tls_cert is None:
            return None
        context = context or ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            # With no password given, OpenSSL would prompt for one.
            context.load_cert_chain(self.tls_cert, self.tls_key, password="")
        except OSError as error:
            raise SettingError(
                f"cannot load the certificate {self.tls_cert} with the key {self.tls_key} "
                f"(both must be PEM, and the key unencrypted): {error}"
            ) from None
        return context
