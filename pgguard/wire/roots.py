"""The root certificates and revocation lists that a DSN names."""

import os
import ssl
from collections.abc import Mapping
from pathlib import Path


def verifying_context(options: Mapping[str, str]) -> ssl.SSLContext:
    """A root certificate that exists is used whatever the mode. Raises ValueError."""
    mode, named = options["sslmode"], options.get("sslrootcert", "")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    newest_only = options.get("ssl_min_protocol_version") == "TLSv1.3"
    context.minimum_version = ssl.TLSVersion.TLSv1_3 if newest_only else ssl.TLSVersion.TLSv1_2
    context.check_hostname = False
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
