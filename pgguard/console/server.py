"""Runs the console: as a process, or on a thread of another program."""

import asyncio
import ipaddress
import signal
import ssl
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager
from typing import Final

import structlog
from aiohttp import web

from pgguard.console.app import Console
from pgguard.console.settings import SettingError, Settings

SHUTDOWN_SECONDS: Final = 10
MAX_HEADER_BYTES: Final = 64 * 1024  # a browser also sends the cookies of the domain's other sites

log = structlog.get_logger()


@asynccontextmanager
async def listening(settings: Settings, tls: ssl.SSLContext | None) -> AsyncIterator[str]:
    """Gives the console's URL."""
    app = Console(settings).application()
    runner = web.AppRunner(
        app, access_log=None, shutdown_timeout=SHUTDOWN_SECONDS, max_field_size=MAX_HEADER_BYTES
    )
    await runner.setup()
    try:
        try:
            if not (tls or settings.allow_plaintext_clients or await _is_loopback(settings.host)):
                raise SettingError(
                    f"passwords would reach {settings.host} unencrypted: give --tls-cert and"
                    " --tls-key, or --allow-plaintext-clients if something in front ends TLS"
                )
            await web.TCPSite(runner, settings.host, settings.port, ssl_context=tls).start()
        except (OSError, UnicodeError) as error:
            raise SettingError(
                f"cannot listen on {settings.host}:{settings.port}: {error}"
            ) from None
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        yield f"{'https' if tls else 'http'}://{host}:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


async def _is_loopback(host: str) -> bool:
    found = await asyncio.get_running_loop().getaddrinfo(host, None)
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)


async def serve(settings: Settings) -> None:
    """Until SIGTERM or SIGINT. SIGHUP reloads the certificate."""
    tls, stop, loop = settings.load_certificate(), asyncio.Event(), asyncio.get_running_loop()

    def reload() -> None:
        try:
            settings.load_certificate()  # a failure would leave the context in use half loaded
            settings.load_certificate(tls)
            log.info("reloaded")
        except SettingError as error:
            log.error("reload_failed", error=str(error))

    loop.add_signal_handler(signal.SIGHUP, reload)
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    async with listening(settings, tls) as url:
        log.info("listening", url=url)
        await stop.wait()


@contextmanager
def in_background(settings: Settings) -> Iterator[str]:
    """Gives the console's URL. With port 0 it takes a free one."""
    stack, console = AsyncExitStack(), listening(settings, settings.load_certificate())
    with closing(asyncio.new_event_loop()) as loop, ThreadPoolExecutor(1) as thread:
        thread.submit(loop.run_forever)
        try:
            yield asyncio.run_coroutine_threadsafe(
                stack.enter_async_context(console), loop
            ).result()
        finally:
            asyncio.run_coroutine_threadsafe(stack.aclose(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
