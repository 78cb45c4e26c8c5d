"""Makes keys and tokens, for a team that has no provider."""

import os
import secrets
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jwt
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from pgguard.tokens.keys import KINDS, MAX_BYTES, algorithms_for


def generate_keys(private_file: Path, public_file: Path) -> None:
    """Raises OSError, and never overwrites a file."""
    key, pem = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    public = key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo)
    _create(private_file, private, 0o600)
    try:
        _create(public_file, public, 0o644)
    except OSError:
        private_file.unlink()
        raise


def _create(path: Path, content: bytes, mode: int) -> None:
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        file.write(content)


def read_private_key(name: str) -> Any:
    """Raises ValueError."""
    try:
        with Path(name).open("rb") as file:
            key = serialization.load_pem_private_key(file.read(MAX_BYTES), password=None)
    except OSError as error:
        raise ValueError(f"{name} cannot be read: {error.strerror}") from None
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise ValueError(f"{name} is not an unencrypted private key in PEM") from None
    if not algorithms_for(key.public_key()):
        raise ValueError(f"the key in {name} is not {KINDS}")
    return key


def issue(private_key: Any, claims: Mapping[str, object], seconds: float) -> str:
    now = time.time()
    times = {"iat": int(now), "exp": round(now + seconds), "jti": secrets.token_urlsafe(12)}
    return jwt.encode({**claims, **times}, private_key, algorithms_for(private_key.public_key())[0])
