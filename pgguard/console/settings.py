"""How one console is set up."""

import ssl
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import psycopg
from psycopg.conninfo import conninfo_to_dict

from pgguard.console.oidc import OpenId
from pgguard.console.paths import VALID_PREFIX
from pgguard.policy.file.identity import issuer_url

MAX_SECRET_LENGTH = 4096


class SettingError(Exception):
    """The console cannot start with what it was given."""


@dataclass(frozen=True)
class Settings:
    # A libpq URL with no login. Its database, if any, is the one offered at sign-in.
    upstream: str | None
    host: str = "127.0.0.1"
    port: int = 9434
    tls_cert: Path | None = None
    tls_key: Path | None = None
    allow_plaintext_clients: bool = False
    idle_timeout: float = 3600
    url: str | None = None  # where people reach it
    oidc_issuer: str | None = None
    oidc_client_id: str | None = None
    oidc_client_secret: Path | None = None
    dsn: str | None = field(default=None, repr=False)  # the console's own login, for OpenID

    def openid(self) -> OpenId | None:
        flags = {
            "--oidc-issuer": self.oidc_issuer,
            "--oidc-client-id": self.oidc_client_id,
            "--oidc-client-secret": self.oidc_client_secret,
            "--dsn": self.dsn,
        }
        if not any(flags.values()):
            if self.upstream is None:
                raise SettingError(
                    "give --upstream, or --oidc-issuer and the flags that go with it"
                )
            return None
        if not (self.oidc_issuer and self.oidc_client_id and self.oidc_client_secret and self.dsn):
            lacking = ", ".join(flag for flag, value in flags.items() if not value)
            raise SettingError(f"signing in by OpenID also needs {lacking}")
        if not (self.oidc_client_id.isprintable() and len(self.oidc_client_id) <= 1000):
            raise SettingError("--oidc-client-id takes up to 1,000 printable characters")
        try:
            issuer = issuer_url(self.oidc_issuer)
        except ValueError as error:
            raise SettingError(f"--oidc-issuer {error}") from None
        return OpenId(issuer, self.oidc_client_id, _read_secret(self.oidc_client_secret))

    def own_login(self) -> dict[str, str]:
        try:
            return {name: str(value) for name, value in conninfo_to_dict(self.dsn or "").items()}
        except psycopg.ProgrammingError:
            raise SettingError("--dsn is not a postgresql:// URL or a key=value string") from None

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
        if self.upstream is None:
            return {}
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


def _read_secret(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            secret = file.read(MAX_SECRET_LENGTH + 1).strip()
    except OSError as error:
        raise SettingError(f"cannot read the client secret {path}: {error.strerror}") from None
    if not (0 < len(secret) <= MAX_SECRET_LENGTH and secret.isascii() and secret.isprintable()):
        raise SettingError(
            f"{path} must hold the client secret alone: one line of up to {MAX_SECRET_LENGTH}"
            " ASCII characters"
        )
    return secret
