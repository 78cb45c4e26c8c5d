"""SCRAM with the server, for the logins in which pgguard has been given the password."""

import ssl
import stringprep
import unicodedata
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

from asn1crypto.x509 import Certificate
from scramp import ScramClient, core
from scramp.core import IterationCount

PLAIN = b"SCRAM-SHA-256"
BOUND = b"SCRAM-SHA-256-PLUS"
_PROHIBITED = (
    stringprep.in_table_a1,
    stringprep.in_table_c21_c22,
    stringprep.in_table_c3,
    stringprep.in_table_c4,
    stringprep.in_table_c5,
    stringprep.in_table_c6,
    stringprep.in_table_c7,
    stringprep.in_table_c8,
    stringprep.in_table_c9,
)

IterationCount.MIN_ITERATION_COUNT = 1  # the least that scram_iterations can be

# Deriving the key is most of a login's cost, and gives the same each time. scramp keeps none.
_may_keep_key = ContextVar("may_keep_key", default=False)
_derive_key = core.hi
_kept_key = lru_cache(maxsize=1024)(_derive_key)


def _salted_password(digest: Any, password: bytes, salt: bytes, iterations: Any) -> Any:
    derive = _kept_key if _may_keep_key.get() else _derive_key
    return derive(digest, password, salt, int(iterations))


core.hi = _salted_password


def proof(exchange: ScramClient, is_own_password: bool) -> bytes:
    """For `asyncio.to_thread`, which gives it a context of its own. No client's key is kept."""
    _may_keep_key.set(is_own_password)
    return str(exchange.get_client_final()).encode()


def client(password: bytes, tls: ssl.SSLSocket | None) -> ScramClient:
    """Bound to `tls` if its certificate allows. Raises ScramException."""
    if tls is not None and _can_bind(tls):
        scram = ScramClient([BOUND.decode()], "user", "", ("tls-server-end-point", tls))
    else:
        scram = ScramClient([PLAIN.decode()], "user", "")
    scram.password = prepare(password)
    return scram


def _can_bind(tls: ssl.SSLSocket) -> bool:
    """The binding uses the hash of the certificate's signature, and EdDSA names none."""
    try:
        certificate = Certificate.load(tls.getpeercert(binary_form=True))
        return certificate.signature_algo not in ("ed25519", "ed448")
    except ValueError:  # a newer kind of signature, such as ML-DSA, which names none either
        return False


def prepare(password: bytes) -> bytes:
    """SASLprep as Postgres does it, which is not quite as scramp does.

    U+200B becomes a space, the checks come before normalising, and a password that fails them is
    used as it is.
    """
    try:
        given = password.decode()
    except UnicodeError:
        return password
    spaced = (" " if stringprep.in_table_c12(each) else each for each in given)
    text = "".join(each for each in spaced if not stringprep.in_table_b1(each))
    if not text or any(is_prohibited(each) for each in text for is_prohibited in _PROHIBITED):
        return password
    if any(map(stringprep.in_table_d1, text)):  # right to left
        is_mixed = any(map(stringprep.in_table_d2, text))
        if is_mixed or not (stringprep.in_table_d1(text[0]) and stringprep.in_table_d1(text[-1])):
            return password
    return unicodedata.normalize("NFKC", text).encode()
