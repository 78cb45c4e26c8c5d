"""Requests to an OpenID provider."""

import json
from collections.abc import Mapping
from typing import Any, Final

import aiohttp

from pgguard.policy.file.identity import secure_url
from pgguard.tokens.keys import MAX_BYTES, KeysUnavailable, PublicKey, parse_keys
from pgguard.wire.http import proxy_for

TIMEOUT_SECONDS: Final = 5.0


class ProviderError(KeysUnavailable):
    """Its message quotes nothing that was sent."""


async def discover(issuer: str, *endpoints: str) -> dict[str, Any]:
    """The provider's configuration, which has each of `endpoints` as a URL that is safe to use."""
    url = issuer.rstrip("/") + "/.well-known/openid-configuration"
    document = await fetch_json(url)
    if not is_same_issuer(document.get("issuer"), issuer):
        raise ProviderError(f"{url} is that of another issuer, {document.get('issuer')!r:.200}")
    for name in [*endpoints, *document.keys() & {"userinfo_endpoint"}]:
        try:
            secure_url(str(document.get(name)))
        except ValueError as error:
            raise ProviderError(f"the {name} in {url} {error}") from None
    return document


def is_same_issuer(named: object, expected: str) -> bool:
    """Some providers end their name in a slash, which people leave out."""
    return isinstance(named, str) and named.removesuffix("/") == expected.removesuffix("/")


async def fetch_keys(issuer: str) -> list[PublicKey]:
    url = (await discover(issuer, "jwks_uri"))["jwks_uri"]
    try:
        return parse_keys(await _fetch(url))
    except ValueError as error:
        raise ProviderError(f"{url} {error}") from None


async def fetch_json(
    url: str, form: Mapping[str, str] | None = None, headers: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """With a form, it is a POST."""
    try:
        document = json.loads(await _fetch(url, form, headers))
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise ProviderError(f"{url} did not answer with a JSON object")
    return document


async def _fetch(
    url: str, form: Mapping[str, str] | None = None, headers: Mapping[str, str] | None = None
) -> bytes:
    options: dict[str, Any] = {"data": form, "headers": headers, "proxy": proxy_for(url)}
    content = b""
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=TIMEOUT_SECONDS)) as client,
            client.request(
                "POST" if form else "GET", url, allow_redirects=False, **options
            ) as reply,
        ):
            if reply.status != 200:
                raise ProviderError(f"{url} answered with HTTP {reply.status}")
            async for chunk in reply.content.iter_any():
                content += chunk
                if len(content) > MAX_BYTES:
                    raise ProviderError(f"{url} sent more than the limit of {MAX_BYTES} bytes")
    except TimeoutError:
        raise ProviderError(f"{url} did not answer in {TIMEOUT_SECONDS:g}s") from None
    except aiohttp.ClientConnectorError as error:
        raise ProviderError(f"{url} cannot be reached: {error.os_error}") from None
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise ProviderError(f"{url} cannot be reached: {type(error).__name__}") from None
    return content
