"""Signing in by OpenID Connect: the authorization code flow, with PKCE.

A sign-in that is under way is kept nowhere, so strangers cannot fill a table with them. Its nonce
and verifier derive from its `state`, the browser's cookie and a key that lives with the process.
"""

import base64
import hashlib
import hmac
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Final
from urllib.parse import quote_plus, urlencode

from pgguard.approvals.people import MAX_NAME_LENGTH
from pgguard.console.logins import Person, Refused
from pgguard.policy.file.model import Issuer
from pgguard.tokens import provider
from pgguard.tokens.verifier import InvalidToken, Verifier, is_text

SIGN_IN_SECONDS: Final = 600
DISCOVERY_SECONDS: Final = 300
MAX_GROUPS: Final = 1000
_STALE: Final = "That sign-in is too old, or was begun in another browser. Try again."


@dataclass(frozen=True)
class Callback:
    """What the browser brings back from the provider."""

    url: str
    cookie: str
    fields: Mapping[str, str]


class OpenId:
    def __init__(self, issuer: str, client_id: str, client_secret: str) -> None:
        self._issuer = issuer
        self._client_id = client_id
        self._client_secret = client_secret
        self._verifier = Verifier(Issuer(name="console", url=issuer, audience=client_id))
        self._key = secrets.token_bytes()
        self._configuration: dict[str, Any] = {}
        self._discovered_at = 0.0

    async def begin(self, callback_url: str, cookie: str, then: str) -> str:
        """Where to send the browser. Raises ProviderError."""
        configuration = await self._discover()
        attempt = f"{int(time.time())}.{secrets.token_urlsafe(12)}.{then}"
        offered = configuration.get("scopes_supported")
        has_groups = isinstance(offered, list) and "groups" in offered
        verifier = self._derive("verifier", cookie, attempt)
        query = {
            "response_type": "code",
            "client_id": self._client_id,
            "redirect_uri": callback_url,
            "scope": "openid email" + " groups" * has_groups,
            "state": f"{self._derive('state', cookie, attempt)}.{attempt}",
            "nonce": self._derive("nonce", cookie, attempt),
            "code_challenge": _base64(hashlib.sha256(verifier.encode()).digest()),
            "code_challenge_method": "S256",
        }
        endpoint = configuration["authorization_endpoint"]
        return f"{endpoint}{'&' if '?' in endpoint else '?'}{urlencode(query)}"

    async def finish(self, callback: Callback) -> tuple[Person, str]:
        """Who signed in, and the page that they wanted. Raises Refused and ProviderError."""
        proof, _, attempt = callback.fields.get("state", "").partition(".")
        expected = self._derive("state", callback.cookie, attempt)
        if not hmac.compare_digest(proof.encode(), expected.encode()):
            raise Refused(403, _STALE)
        began, _, then = attempt.split(".", 2)
        if time.time() - int(began) > SIGN_IN_SECONDS:
            raise Refused(403, _STALE)
        if "code" not in callback.fields:
            error = callback.fields.get("error", "no reason given")
            raise Refused(403, f"Your identity provider did not sign you in: {error[:100]}.")
        tokens = await self._redeem(callback, self._derive("verifier", callback.cookie, attempt))
        nonce = self._derive("nonce", callback.cookie, attempt)
        claims = await self._verify(str(tokens.get("id_token")), nonce)
        return _person(await self._user_info(tokens, claims["sub"]), claims), then

    def _derive(self, purpose: str, cookie: str, attempt: str) -> str:
        return _base64(hmac.digest(self._key, repr((purpose, cookie, attempt)).encode(), "sha256"))

    async def _discover(self) -> dict[str, Any]:
        if not self._configuration or time.monotonic() - self._discovered_at > DISCOVERY_SECONDS:
            self._configuration = await provider.discover(
                self._issuer, "authorization_endpoint", "token_endpoint"
            )
            self._discovered_at = time.monotonic()
        return self._configuration

    async def _redeem(self, callback: Callback, verifier: str) -> dict[str, Any]:
        configuration = await self._discover()
        form = {
            "grant_type": "authorization_code",
            "code": callback.fields["code"],
            "redirect_uri": callback.url,
            "code_verifier": verifier,
        }
        headers = {}
        methods = str(configuration.get("token_endpoint_auth_methods_supported"))
        if "client_secret_post" in methods and "client_secret_basic" not in methods:
            form |= {"client_id": self._client_id, "client_secret": self._client_secret}
        else:
            login = f"{quote_plus(self._client_id)}:{quote_plus(self._client_secret)}"
            headers["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
        return await provider.fetch_json(configuration["token_endpoint"], form, headers)

    async def _verify(self, id_token: str, nonce: str) -> dict[str, Any]:
        # Sign-ins are rare, so the keys at hand may include one that has since been withdrawn.
        await self._verifier.refresh()
        try:
            claims = (await self._verifier.verify(id_token)).claims
        except InvalidToken as error:
            raise provider.ProviderError(f"its ID token was refused: {error}") from None
        if claims.get("nonce") != nonce or claims.get("azp", self._client_id) != self._client_id:
            raise provider.ProviderError("its ID token belongs to another sign-in")
        return claims

    async def _user_info(self, tokens: dict[str, Any], subject: str) -> dict[str, Any]:
        """Some providers give the email address and the groups only here."""
        url = self._configuration.get("userinfo_endpoint")
        if url is None:
            return {}
        headers = {"Authorization": f"Bearer {tokens.get('access_token')}"}
        info = await provider.fetch_json(url, headers=headers)
        if info.get("sub") != subject:
            raise provider.ProviderError("its user info is that of another person")
        return info


def _person(info: dict[str, Any], id_claims: dict[str, Any]) -> Person:
    claims = info | id_claims
    email, groups = claims.get("email"), claims.get("groups")
    is_verified = all(each.get("email_verified", True) in (True, "true") for each in (info, claims))
    groups = groups if isinstance(groups, list) else [groups]
    return Person(
        claims["sub"],
        str(email) if is_verified and is_text(email, MAX_NAME_LENGTH) else None,
        [group for group in groups[:MAX_GROUPS] if is_text(group, MAX_NAME_LENGTH)],
    )


def _base64(digest: bytes) -> str:
    return base64.urlsafe_b64encode(digest).decode().rstrip("=")
