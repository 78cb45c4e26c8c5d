"""Delivers announcements as Standard Webhooks specifies. No session waits for that."""

import asyncio
import base64
import binascii
import hmac
import time
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from http import HTTPStatus
from random import uniform
from typing import Final
from urllib.parse import urlsplit

import aiohttp
import structlog

from pgguard.session.record.events import Login
from pgguard.telemetry import announcement
from pgguard.telemetry.chain import read_key
from pgguard.wire.http import proxy_for

MAX_IN_FLIGHT: Final = 100
CONNECT_SECONDS: Final = 5
TIMEOUT_SECONDS: Final = 15
PAUSES: Final = (0, 1, 10, 60)  # ahead of each try
JITTER: Final = 0.2
MAX_RETRY_AFTER: Final = 3600
CLOSING_SECONDS: Final = 2
KEY_PREFIX: Final = b"whsec_"
_BUSY: Final = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)

log = structlog.get_logger()


def parse_url(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("write it as https://HOST/PATH")
    return text


def read_signing_key(path: str) -> bytes:
    """The bytes that a whsec_ key encodes, or any other text as it is. Raises ValueError."""
    key = read_key(path)
    if not key.startswith(KEY_PREFIX):
        return key
    encoded = b"".join(key.removeprefix(KEY_PREFIX).split()).rstrip(b"=")  # openssl wraps its lines
    try:
        return base64.b64decode(encoded + b"=" * (-len(encoded) % 4), validate=True)
    except binascii.Error:
        raise ValueError(f"in {path}, what follows whsec_ is not base64") from None


class Webhook:
    """Such a URL is a secret, so no log line has it."""

    def __init__(self, url: str, key: bytes | None, console_url: str | None) -> None:
        self._url = url
        self._proxy = proxy_for(url)
        self._key = key or url.encode()
        self._console_url = console_url
        self._deliveries: set[asyncio.Task[None]] = set()
        self._quiet_until = 0.0  # a Retry-After speaks for the receiver, not for one message
        self._is_gone = False
        self.failures = 0

    def announce(self, login: Login, request: str, headline: str) -> None:
        self._send(request, announcement.body(login, request, headline, self._console_url))

    def announce_ending(self, ending: announcement.Ending) -> None:
        self._send(ending.message_id(), announcement.ending_body(ending, self._console_url))

    def _send(self, request: str, body: bytes) -> None:
        if len(self._deliveries) >= MAX_IN_FLIGHT:
            self._give_up(request, f"{MAX_IN_FLIGHT} others are still on their way")
            return
        delivery = asyncio.create_task(self._deliver(request, body))
        self._deliveries.add(delivery)
        delivery.add_done_callback(self._deliveries.discard)

    async def close(self) -> None:
        if self._deliveries:
            _, late = await asyncio.wait(self._deliveries, timeout=CLOSING_SECONDS)
            for delivery in late:
                delivery.cancel()
            await asyncio.gather(*late, return_exceptions=True)

    def _headers(self, request: str, body: bytes) -> dict[str, str]:
        now = str(int(time.time()))  # the receiver holds it against its own wall clock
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
                quiet = self._quiet_until - time.monotonic()
                await asyncio.sleep(max(pause * uniform(1, 1 + JITTER), quiet))
                cause, is_worth_repeating = await self._post(request, body)
                if not is_worth_repeating:
                    break
        finally:
            if cause:
                self._give_up(request, cause)

    async def _post(self, request: str, body: bytes) -> tuple[str, bool]:
        """Why it failed, if it did, and whether another try could go better."""
        if self._is_gone:
            return "HTTP 410 earlier, so nothing is sent until the proxy restarts", False
        timeout = aiohttp.ClientTimeout(total=TIMEOUT_SECONDS, connect=CONNECT_SECONDS)
        headers = self._headers(request, body)
        try:
            async with (
                aiohttp.ClientSession(timeout=timeout) as client,
                client.post(
                    self._url, data=body, headers=headers, proxy=self._proxy, allow_redirects=False
                ) as reply,
            ):
                return self._judge(reply)
        except (aiohttp.ClientError, OSError, ValueError) as error:
            return type(error).__name__, not isinstance(error, aiohttp.InvalidURL)

    def _judge(self, reply: aiohttp.ClientResponse) -> tuple[str, bool]:
        is_worth_repeating = reply.status in _BUSY or reply.status >= 500
        if is_worth_repeating:
            wait = min(_seconds_in(reply.headers.get("Retry-After", "")), MAX_RETRY_AFTER)
            self._quiet_until = max(self._quiet_until, time.monotonic() + wait)
        self._is_gone |= reply.status == HTTPStatus.GONE
        return "" if 200 <= reply.status < 300 else f"HTTP {reply.status}", is_worth_repeating

    def _give_up(self, request: str, cause: str) -> None:
        self.failures += 1
        log.error("webhook_failed", request=request, cause=cause)


def _seconds_in(retry_after: str) -> float:
    """It is a number of seconds or a date. Anything else asks for no wait."""
    if retry_after.isdecimal():
        return float(retry_after)
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(retry_after):
            return mktime_tz(date) - time.time()
    return 0
