"""Which of a server's certificates to believe, decided as libpq decides it."""

import ipaddress
import os
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any

ALPN = "postgresql"
IpAddress = ipaddress.IPv4Address | ipaddress.IPv6Address


def as_address(host: str) -> IpAddress | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def client_context(options: Mapping[str, str], host: str) -> ssl.SSLContext:
    """A root certificate that exists is used whatever the mode. Raises ValueError."""
    mode, named = options["sslmode"], options.get("sslrootcert", "")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    newest_only = options.get("ssl_min_protocol_version") == "TLSv1.3"
    context.minimum_version = ssl.TLSVersion.TLSv1_3 if newest_only else ssl.TLSVersion.TLSv1_2
    context.set_alpn_protocols([ALPN])
    context.check_hostname = mode == "verify-full" and as_address(host) is None
    root = Path(named or "~/.postgresql/root.crt")
    try:
        if named == "system":
            context.load_default_certs()
        else:
            context.load_verify_locations(root.expanduser())
    except (OSError, RuntimeError) as error:
        is_absent = isinstance(error, FileNotFoundError | PermissionError | RuntimeError)
        if named or mode.startswith("verify") or not is_absent:
            raise ValueError(f"cannot read the root certificate {root}: {error}") from None
        context.verify_mode = ssl.CERT_NONE
    _load_revocations(context, options)
    return context


def _load_revocations(context: ssl.SSLContext, options: Mapping[str, str]) -> None:
    """libpq passes over a list that it cannot use, and so accepts what the list revokes."""
    file, folder = options.get("sslcrl") or None, options.get("sslcrldir") or None
    is_verifying = context.verify_mode != ssl.CERT_NONE
    if not (file or folder):
        file = os.path.expanduser("~/.postgresql/root.crl")  # noqa: PTH111 (there may be no home)
        is_system = options.get("sslrootcert") == "system"
        if is_system or not is_verifying or not os.access(file, os.F_OK):
            return
    if not is_verifying:
        raise ValueError("a revocation list needs a root certificate: set sslrootcert")
    if folder and not Path(folder).is_dir():
        raise ValueError(f"cannot read the revocation lists in {folder}: it is not a folder")
    try:
        context.load_verify_locations(file, folder)
    except OSError as error:
        raise ValueError(f"cannot read the revocation list {file}: {error}") from None
    context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN


def names_address(certificate: Mapping[str, Any], address: IpAddress) -> bool:
    """libpq also finds an address among the DNS names, or as the common name. OpenSSL does not."""
    alternatives = certificate.get("subjectAltName", ())
    addresses = [name for kind, name in alternatives if kind == "IP Address"]
    names = [name for kind, name in alternatives if kind == "DNS"]
    if not addresses:
        subject = [pair for part in certificate.get("subject", ()) for pair in part]
        names += [name for kind, name in subject if kind == "commonName"][:1]
    return any(as_address(name) == address for name in addresses + names)
