"""The read-only HTTP server on the metrics address."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from importlib.resources import files
from time import thread_time
from typing import Final

from aiohttp import web
from aiohttp.typedefs import Handler

from pgguard.telemetry.health import Health

SHUTDOWN_SECONDS: Final = 1.0
KEEPALIVE_SECONDS: Final = 75.0
MAX_HEADER_BYTES = 64 * 1024  # a browser also sends the cookies of the domain's other sites
REST_PER_WORK: Final = 3
PAGE_FILES: Final = {
    "/": ("index.html", "text/html"),
    "/status.css": ("status.css", "text/css"),
    **{
        f"/{name}": (name, "text/javascript")
        for name in ("status.js", "parts.js", "sessions.js", "locks.js", "events.js")
    },
}
HEADERS: Final = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}

Pieces = Callable[[], Awaitable[Iterator[bytes]]]


def runner(health: Health, metrics: Pieces, status: Pieces) -> web.AppRunner:
    # One report is built at a time, so that many readers cost a session no more wait than one.
    building = asyncio.Lock()

    def report(pieces: Pieces, content_type: str) -> Handler:
        async def handle(_: web.Request) -> web.Response:
            ready = await pieces()  # outside the lock, so that a slow server delays no scrape
            async with building:
                return reply(await build(ready), content_type)

        return handle

    async def readyz(_: web.Request) -> web.Response:
        if reason := health.unready_because():
            return reply(f"not ready: {reason}\n".encode(), "text/plain", 503)
        return reply(b"ready\n", "text/plain")

    app = web.Application()
    app.router.add_get("/metrics", report(metrics, "text/plain; version=0.0.4"))
    app.router.add_get("/status.json", report(status, "application/json"))
    app.router.add_get("/healthz", fixed(b"ok\n", "text/plain"))
    app.router.add_get("/readyz", readyz)
    for route, (name, content_type) in PAGE_FILES.items():
        content = files("pgguard.telemetry").joinpath("page", name).read_bytes()
        app.router.add_get(route, fixed(content, content_type))
    return web.AppRunner(
        app,
        access_log=None,
        shutdown_timeout=SHUTDOWN_SECONDS,
        keepalive_timeout=KEEPALIVE_SECONDS,
        max_field_size=MAX_HEADER_BYTES,
    )


async def build(pieces: Iterator[bytes]) -> bytes:
    """Rests after each piece. Given one turn between pieces, a busy client would fall behind."""
    body = []
    resumed = thread_time()
    for piece in pieces:
        body.append(piece)
        await asyncio.sleep(REST_PER_WORK * (thread_time() - resumed))
        resumed = thread_time()
    return b"".join(body)


def fixed(body: bytes, content_type: str) -> Handler:
    async def handle(_: web.Request) -> web.Response:
        return reply(body, content_type)

    return handle


def reply(body: bytes, content_type: str, status: int = 200) -> web.Response:
    headers = {**HEADERS, "Content-Type": f"{content_type}; charset=utf-8"}
    return web.Response(body=body, status=status, headers=headers)
