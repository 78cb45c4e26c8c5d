"""An issuer's public keys, from PEM or a JWKS."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

import jwt
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519, rsa
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from cryptography.x509 import load_pem_x509_certificate

MAX_BYTES: Final = 1024 * 1024
MAX_KEYS: Final = 100
MIN_RSA_BITS: Final = 2048
KINDS: Final = f"RSA of {MIN_RSA_BITS} bits or more, P-256, P-384, P-521, Ed25519 or Ed448"
_RSA: Final = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512")
_CURVES: Final = {"secp256r1": ("ES256",), "secp384r1": ("ES384",), "secp521r1": ("ES512",)}
# No HS256: an issuer's keys are public, so anyone could make such a signature.
ALGORITHMS: Final = (*_RSA, "ES256", "ES384", "ES512", "EdDSA")
_PEM: Final = re.compile(r"-----BEGIN ([A-Z ]+)-----.*?-----END \1-----", re.DOTALL)


class KeysUnavailable(Exception):
    """An issuer's keys cannot be had. The message is for the operator."""


@dataclass(frozen=True)
class PublicKey:
    key: Any
    algorithms: tuple[str, ...]
    id: str | None = None

    def may_have_signed(self, algorithm: str, key_id: str | None) -> bool:
        return algorithm in self.algorithms and (key_id is None or self.id in (None, key_id))


def algorithms_for(key: object) -> tuple[str, ...]:
    if isinstance(key, rsa.RSAPublicKey):
        return _RSA if key.key_size >= MIN_RSA_BITS else ()
    if isinstance(key, ec.EllipticCurvePublicKey):
        return _CURVES.get(key.curve.name, ())
    return ("EdDSA",) if isinstance(key, ed25519.Ed25519PublicKey | ed448.Ed448PublicKey) else ()


def read_keys(path: Path) -> list[PublicKey]:
    try:
        if path.exists() and not path.is_file():
            raise ValueError("is not a plain file")
        with path.open("rb") as file:
            return parse_keys(file.read(MAX_BYTES + 1))
    except OSError as error:
        raise KeysUnavailable(f"{path} cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise KeysUnavailable(f"{path} {error}") from None


def parse_keys(content: bytes) -> list[PublicKey]:
    """Raises ValueError, whose message follows the name of the source."""
    if len(content) > MAX_BYTES:
        raise ValueError(f"is larger than the limit of {MAX_BYTES} bytes")
    blocks = list(_PEM.finditer(content.decode(errors="replace")))
    keys = [_from_pem(block[1], block[0]) for block in blocks] or _from_jwks(content)
    if len(keys) > MAX_KEYS:
        raise ValueError(f"holds more than the limit of {MAX_KEYS} keys")
    if not (usable := [key for key in keys if key.algorithms]):
        raise ValueError(f"holds no public key for signatures that is {KINDS}")
    return usable


def _from_pem(label: str, block: str) -> PublicKey:
    if "PRIVATE" in label:
        raise ValueError("holds a private key, where only the public one belongs")
    try:
        if label == "CERTIFICATE":
            key: object = load_pem_x509_certificate(block.encode()).public_key()
        else:
            key = load_pem_public_key(block.encode())
    except (ValueError, UnsupportedAlgorithm):
        raise ValueError(f"holds a {label} block that is damaged, or of an unknown kind") from None
    return PublicKey(key, algorithms_for(key))


def _from_jwks(content: bytes) -> list[PublicKey]:
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is neither PEM text in UTF-8 nor JSON: {error}") from None
    entries = document.get("keys", [document]) if isinstance(document, dict) else None
    if not isinstance(entries, list) or not all(isinstance(each, dict) for each in entries):
        raise ValueError('is JSON, but not a JWKS, which is {"keys": [{...}]}')
    if any("d" in entry for entry in entries):
        raise ValueError("holds a private key, where only the public one belongs")
    keys = []
    for entry in entries:
        # A provider may also list keys for encryption, and kinds that are newer than PyJWT.
        with suppress(jwt.PyJWTError, ValueError, TypeError, KeyError, NotImplementedError):
            if entry.get("use", "sig") == "sig":
                key = jwt.PyJWK(entry).key
                named = [each for each in algorithms_for(key) if entry.get("alg", each) == each]
                keys.append(PublicKey(key, tuple(named), entry.get("kid")))
    return keys
