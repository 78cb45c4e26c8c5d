"""How one proxy is set up."""

import ssl
from dataclasses import dataclass
from pathlib import Path

from pgguard.proxy.trust import ALPN
from pgguard.proxy.upstream import Upstream
from pgguard.telemetry.approvals import Ledger


class SettingError(Exception):
    """The proxy cannot start or reload with what it was given."""


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Settings:
    upstream: Upstream
    probe_dsn: dict[str, str] | None
    listen: Address
    metrics: Address
    policy: Path | None
    passfile: Path | None
    audit_log: str | None
    audit_key: bytes | None
    audit_required: bool
    console_url: str | None
    webhook: str | None
    webhook_key: bytes | None
    approvals_dsn: tuple[Ledger, ...]
    tls_cert: Path | None
    tls_key: Path | None
    allow_plaintext_clients: bool
    allow_passwordless_clients: bool
    max_sessions: int
    login_timeout: float
    drain_delay: float
    drain_grace: float
    reuse_port: bool

    def load_certificate(self) -> ssl.SSLContext | None:
        if self.tls_cert is None:
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.options |= ssl.OP_NO_RENEGOTIATION | ssl.OP_NO_TICKET
        context.num_tickets = 0
        context.set_alpn_protocols([ALPN])
        try:
            # With no password given, OpenSSL would prompt for one and stop the event loop.
            context.load_cert_chain(self.tls_cert, self.tls_key, password="")
        except OSError as error:
            raise SettingError(
                f"cannot load the certificate {self.tls_cert} with the key {self.tls_key} "
                f"(both must be PEM, and the key unencrypted): {error}"
            ) from None
        return context
