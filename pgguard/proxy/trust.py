"""Which of a server's certificates to believe, decided as libpq decides it."""

import ipaddress
import ssl
from collections.abc import Mapping
from typing import Any

from pgguard.wire.roots import verifying_context

ALPN = "postgresql"
IpAddress = ipaddress.IPv4Address | ipaddress.IPv6Address


def as_address(host: str) -> IpAddress | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def client_context(options: Mapping[str, str], host: str) -> ssl.SSLContext:
    """Raises ValueError."""
    context = verifying_context(options)
    context.set_alpn_protocols([ALPN])
    context.check_hostname = options["sslmode"] == "verify-full" and as_address(host) is None
    return context


def names_address(certificate: Mapping[str, Any], address: IpAddress) -> bool:
    """libpq also finds an address among the DNS names, or as the common name. OpenSSL does not."""
    alternatives = certificate.get("subjectAltName", ())
    addresses = [name for kind, name in alternatives if kind == "IP Address"]
    names = [name for kind, name in alternatives if kind == "DNS"]
    if not addresses:
        subject = [pair for part in certificate.get("subject", ()) for pair in part]
        names += [name for kind, name in subject if kind == "commonName"][:1]
    return any(as_address(name) == address for name in addresses + names)
