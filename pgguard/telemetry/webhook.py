"""Announces each new request for approval to a URL. No session waits for that."""

import asyncio
import base64
import hmac
import html
import json
from collections.abc import Callable
from typing import Final
from urllib.parse import urlencode, urlsplit

import aiohttp
import structlog

from pgguard.session.record.events import Login

MAX_IN_FLIGHT: Final = 100
TIMEOUT_SECONDS: Final = 10
PAUSES: Final = (0, 1, 10, 60)  # ahead of each try
CLOSING_SECONDS: Final = 2

log = structlog.get_logger()


def parse_url(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("write it as https://HOST/PATH")
    return text


class Webhook:
    """Such a URL is a secret, so no log line has it."""

    def __init__(
        self, url: str, key: bytes | None, console_url: str | None, clock: Callable[[], float]
    ) -> None:
        self._url = url
        self._key = key or url.encode()
        self._console_url = console_url
        self._clock = clock
        self._deliveries: set[asyncio.Task[None]] = set()
        self.failures = 0

    def announce(self, login: Login, request: str, headline: str) -> None:
        if len(self._deliveries) >= MAX_IN_FLIGHT:
            self._give_up(request, f"{MAX_IN_FLIGHT} others are still on their way")
            return
        delivery = asyncio.create_task(self._deliver(request, self._body(login, request, headline)))
        self._deliveries.add(delivery)
        delivery.add_done_callback(self._deliveries.discard)

    async def close(self) -> None:
        if self._deliveries:
            _, late = await asyncio.wait(self._deliveries, timeout=CLOSING_SECONDS)
            for delivery in late:
                delivery.cancel()
            await asyncio.gather(*late, return_exceptions=True)

    def _body(self, login: Login, request: str, headline: str) -> bytes:
        link = None
        if self._console_url:
            query = urlencode({"database": login.database})
            link = f"{self._console_url}/requests/{request}?{query}"
        # An agent chooses its tables' names, and Slack would take <!channel> for a mention.
        asking = html.escape(f"{login.user} on {login.database} asks: {headline}.", quote=False)
        how = f"<{link}|Review {request}>" if link else f"Run: pgguard approvals show {request}"
        fields = {
            "text": f"{asking} {how}",
            "type": "approval.requested",
            "id": request,
            "user": login.user,
            "database": login.database,
            "summary": headline,
            "url": link,
        }
        return json.dumps(fields).encode()

    def _headers(self, request: str, body: bytes) -> dict[str, str]:
        now = str(int(self._clock()))
        signature = hmac.digest(self._key, f"{request}.{now}.".encode() + body, "sha256")
        return {
            "content-type": "application/json",
            "webhook-id": request,
            "webhook-timestamp": now,
            "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
        }

    async def _deliver(self, request: str, body: bytes) -> None:
        cause = "the proxy stopped"
        try:
            for pause in PAUSES:
                await asyncio.sleep(pause)
                cause, is_worth_repeating = await self._post(request, body)
                if not is_worth_repeating:
                    break
        finally:
            if cause:
                self._give_up(request, cause)

    async def _post(self, request: str, body: bytes) -> tuple[str, bool]:
        """Why it failed, if it did. What may have arrived is not repeated."""
        timeout = aiohttp.ClientTimeout(total=TIMEOUT_SECONDS)
        headers = self._headers(request, body)
        try:
            async with (
                aiohttp.ClientSession(timeout=timeout, headers=headers) as client,
                client.post(self._url, data=body, allow_redirects=False) as reply,
            ):
                cause = "" if reply.status < 300 else f"HTTP {reply.status}"
                return cause, reply.status == 429 or reply.status >= 500
        except (aiohttp.ClientError, OSError, ValueError) as error:
            return type(error).__name__, isinstance(error, aiohttp.ClientConnectorError)

    def _give_up(self, request: str, cause: str) -> None:
        self.failures += 1
        log.error("webhook_failed", request=request, cause=cause)
