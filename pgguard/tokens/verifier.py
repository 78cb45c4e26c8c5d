"""Verifies one issuer's tokens, and keeps its keys fresh.

verifier = Verifier(issuer)             # an [[issuer]] of a policy
token = await verifier.verify(text)     # raises InvalidToken
"""

import asyncio
import json
import math
import re
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final

import jwt
import structlog

from pgguard.policy.file.model import Issuer
from pgguard.tokens import provider
from pgguard.tokens.keys import ALGORITHMS, KeysUnavailable, PublicKey, read_keys

MAX_TOKEN_BYTES: Final = 16 * 1024
MAX_SUBJECT_LENGTH: Final = 255  # as in OpenID Connect
CLOCK_SKEW_SECONDS: Final = 30  # for a token from the future; expiry is exact
REFRESH_SECONDS: Final = 300.0
PAUSE_SECONDS: Final = 1.0  # between fetches, however many unknown keys are shown
MAX_KEY_AGE_SECONDS: Final = 24 * 3600.0
_UNSTORABLE: Final = re.compile("[\0\ud800-\udfff]")
_SIGNATURES: Final = jwt.PyJWS(algorithms=list(ALGORITHMS))

log = structlog.get_logger()


class InvalidToken(Exception):
    """The message is the cause, and quotes nothing of the token."""

    def __init__(self, cause: str, *, is_genuine: bool = False) -> None:
        super().__init__(cause)
        self.is_genuine = is_genuine  # the issuer signed it, so its holder may be told the cause


@dataclass(frozen=True)
class Token:
    subject: str
    expires_at: float  # by time.time()
    claims: dict[str, Any] = field(repr=False)


class Verifier:
    def __init__(self, issuer: Issuer, folder: Path = Path()) -> None:
        """`folder` is the policy file's. Raises KeysUnavailable if a file of keys is unusable."""
        self.issuer = issuer
        self._file = None if issuer.keys is None else folder / issuer.keys
        self._keys = [] if self._file is None else read_keys(self._file)
        self._loaded_at = -math.inf if self._file is None else time.monotonic()
        self._tried_at = -math.inf
        self._fault = ""
        self._loading: asyncio.Task[None] | None = None

    async def verify(self, text: bytes | str) -> Token:
        """Waits for the provider only if no key that is at hand made the signature."""
        encoded = text.encode(errors="replace") if isinstance(text, str) else text
        if len(encoded) > MAX_TOKEN_BYTES:
            raise InvalidToken(f"it is larger than the limit of {MAX_TOKEN_BYTES} bytes")
        encoded = encoded.strip()  # it may have been read from a file
        algorithm, key_id = _read_header(encoded)
        if time.monotonic() - self._loaded_at > REFRESH_SECONDS:
            self.refresh()
        payload = self._open(encoded, algorithm, key_id)
        if payload is None and not (key_id and any(key.id == key_id for key in self._usable())):
            await asyncio.shield(self.refresh())
            payload = self._open(encoded, algorithm, key_id)
        if payload is None:
            raise InvalidToken(self._why_unverified(algorithm, key_id))
        return _check_claims(payload, self.issuer, time.time())

    def refresh(self) -> asyncio.Task[None]:
        """Starts to load the keys again, unless that is under way."""
        if self._loading is None or self._loading.done():
            self._loading = asyncio.create_task(self._load())
        return self._loading

    async def _load(self) -> None:
        await asyncio.sleep(max(self._tried_at + PAUSE_SECONDS - time.monotonic(), 0))
        try:
            if self._file is None:
                keys = await provider.fetch_keys(self.issuer.iss)
            else:
                keys = await asyncio.to_thread(read_keys, self._file)
        except KeysUnavailable as error:
            if str(error) != self._fault:
                log.error("issuer_keys_unavailable", issuer=self.issuer.name, cause=str(error))
            self._fault = str(error)
        else:
            if self._fault or keys != self._keys:
                log.info("issuer_keys_loaded", issuer=self.issuer.name, keys=len(keys))
            self._keys, self._loaded_at, self._fault = keys, time.monotonic(), ""
        self._tried_at = time.monotonic()

    def _usable(self) -> list[PublicKey]:
        return self._keys if time.monotonic() - self._loaded_at < MAX_KEY_AGE_SECONDS else []

    def _open(self, encoded: bytes, algorithm: str, key_id: str | None) -> bytes | None:
        for key in self._usable():
            if key.may_have_signed(algorithm, key_id):
                try:
                    return bytes(_SIGNATURES.decode(encoded, key.key, [algorithm]))
                except jwt.PyJWTError:
                    continue
        return None

    def _why_unverified(self, algorithm: str, key_id: str | None) -> str:
        keys = self._usable()
        if any(key.may_have_signed(algorithm, key_id) for key in keys):
            cause = "its signature is wrong"
        elif key_id and any(key.id == key_id for key in keys):
            cause = f"its algorithm, {algorithm}, is not that of its key"
        else:
            cause = f"the issuer has no known {algorithm} key that could have signed it"
        return f"{cause}, and the keys cannot be loaded: {self._fault}" if self._fault else cause


def _read_header(encoded: bytes) -> tuple[str, str | None]:
    try:
        header = _SIGNATURES.get_unverified_header(encoded)
    except (jwt.PyJWTError, ValueError, RecursionError):
        raise InvalidToken("it is not a signed JWT") from None
    if header.get("alg") not in ALGORITHMS:
        raise InvalidToken(f"its algorithm is not one of {', '.join(ALGORITHMS)}")
    return header["alg"], header.get("kid")


def _check_claims(payload: bytes, issuer: Issuer, now: float) -> Token:
    try:
        claims = json.loads(payload)
    except (ValueError, RecursionError):
        claims = None
    if not isinstance(claims, dict):
        raise InvalidToken("its claims are not a JSON object", is_genuine=True)
    if cause := _fault_in(claims, issuer, now):
        raise InvalidToken(cause, is_genuine=True)
    return Token(claims["sub"], claims["exp"], claims)


def _fault_in(claims: dict[str, Any], issuer: Issuer, now: float) -> str:
    for name in ("iss", "aud", "sub", "exp"):
        if claims.get(name) is None:
            return f'it lacks the claim "{name}"'
    if not provider.is_same_issuer(claims["iss"], issuer.iss):
        return f'its issuer (iss) is not "{issuer.iss}"'
    audiences = claims["aud"] if isinstance(claims["aud"], list) else [claims["aud"]]
    if issuer.audience not in audiences:
        return f'its audience (aud) is not "{issuer.audience}"'
    for name in ("exp", "nbf", "iat"):
        seconds = claims.get(name, 0)
        if type(seconds) not in (int, float) or not 0 <= seconds < 1e11:
            return f'its claim "{name}" is not a time in seconds since 1970'
    if claims["exp"] <= now:
        return f"it expired {now - claims['exp']:.0f}s ago"
    if (early := max(claims.get("nbf", 0), claims.get("iat", 0)) - now) > CLOCK_SKEW_SECONDS:
        return f"it is not valid for another {early:.0f}s"
    if not is_text(claims["sub"], MAX_SUBJECT_LENGTH):
        return f"its subject (sub) is not text of 1 to {MAX_SUBJECT_LENGTH} characters"
    return ""


def is_text(value: object, longest: int) -> bool:
    """Whether Postgres can store it."""
    return isinstance(value, str) and 0 < len(value) <= longest and not _UNSTORABLE.search(value)
