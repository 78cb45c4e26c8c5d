"""The client's half of a login with a token, and the principal that a login acts as."""

import asyncio
from dataclasses import dataclass
from pathlib import Path

from pgguard.policy.decide.principal import Principal
from pgguard.policy.file.model import Issuer, Policy, Profile
from pgguard.proxy.channel import Channel
from pgguard.proxy.passfile import Passfile
from pgguard.proxy.settings import SettingError
from pgguard.proxy.startup import Rejected, reject
from pgguard.tokens.claims import principal_for
from pgguard.tokens.keys import KeysUnavailable
from pgguard.tokens.verifier import (
    MAX_TOKEN_BYTES,
    REFRESH_SECONDS,
    InvalidToken,
    Token,
    Verifier,
)
from pgguard.wire import backend
from pgguard.wire.frames import HEADER_BYTES, ProtocolError, frame_size

# So much of an oversized token is read, since a client that is still writing would miss the error.
MAX_DISCARDED_BYTES = 16 * 1024 * 1024
_ASK = backend.Authentication.build(method=backend.AUTHENTICATION_CLEARTEXT, data=b"")


@dataclass(frozen=True)
class Bearer:
    """A token, and the issuer against which it was verified."""

    issuer: Issuer
    token: Token


class TokenLogins:
    def __init__(self, passfile: Passfile, policy_file: Path | None) -> None:
        self.passfile = passfile
        self._folder = Path() if policy_file is None else policy_file.parent
        self._verifiers: dict[str, Verifier] = {}

    def verifiers_for(self, policy: Policy) -> dict[str, Verifier]:
        """For `adopt`. Raises SettingError."""
        for profile in policy.profiles:
            if profile.issuer is not None and self.passfile.path is None:
                raise SettingError(
                    f'the profile "{profile.name}" takes tokens, so pgguard must log in to '
                    "Postgres itself: give it the role's password with --passfile"
                )
        return {issuer.name: self._verifier(issuer) for issuer in policy.issuers}

    def _verifier(self, issuer: Issuer) -> Verifier:
        """A file is read anew. Fetched keys are kept, in case their provider is down just now."""
        kept = self._verifiers.get(issuer.name)
        if kept is not None and kept.issuer == issuer and issuer.keys is None:
            return kept
        try:
            return Verifier(issuer, self._folder)
        except KeysUnavailable as error:
            raise SettingError(f'the keys of the issuer "{issuer.name}": {error}') from None

    def adopt(self, verifiers: dict[str, Verifier]) -> None:
        self._verifiers = verifiers
        self._refresh()

    async def keep_refreshing(self) -> None:
        """So that a key which has been withdrawn stops working, however rare logins are."""
        while True:
            await asyncio.sleep(REFRESH_SECONDS)
            self._refresh()

    def _refresh(self) -> None:
        for verifier in self._verifiers.values():
            verifier.refresh()

    async def authenticate(self, client: Channel, issuer: str, is_local: bool) -> Bearer:
        """Raises Rejected."""
        if client.tls is None and not is_local:
            text = "this login takes a token, and only over TLS; use sslmode=verify-full"
            raise reject("plaintext", "28000", text)
        verifier = self._verifiers[issuer]
        await client.write(_ASK)
        try:
            return Bearer(verifier.issuer, await verifier.verify(await _read_password(client)))
        except InvalidToken as error:
            raise _refused(error) from None

    def principal(self, profile: Profile, role: str, bearer: Bearer | None) -> Principal:
        """Under the policy now in force. Raises Rejected."""
        wanted = None if profile.issuer is None else self._verifiers[profile.issuer].issuer
        if wanted != (bearer and bearer.issuer):
            text = "the policy has changed how this login must identify itself. Connect again."
            raise reject("invalid_token", "28000", text)
        try:
            return principal_for(profile, role, bearer.token if bearer else None)
        except InvalidToken as error:
            raise _refused(error) from None


async def _read_password(client: Channel) -> bytes:
    """Of one that is too large, only enough to show that."""
    header = await client.read(HEADER_BYTES)
    size = frame_size(header, 0) - HEADER_BYTES
    if header[:1] != b"p":
        raise ProtocolError("a password was expected")
    password = await client.read(min(size, MAX_TOKEN_BYTES + 2))
    left = min(size, MAX_DISCARDED_BYTES) - len(password)
    while left > 0:
        left -= len(await client.read(min(left, MAX_TOKEN_BYTES)))
    return password.removesuffix(b"\0")


def _refused(error: InvalidToken) -> Rejected:
    """A stranger learns nothing of the issuer or its keys."""
    told = str(error) if error.is_genuine else "it could not be verified; pgguard's log says why"
    text = f"the password must be a valid token, and was refused: {told}"
    return reject("invalid_token", "28P01", text, cause=str(error))
