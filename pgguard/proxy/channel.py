"""A connection while it logs in, read and written with await.

It works on the bare socket, which `Link` takes over afterwards: asyncio's transports cost a third
more CPU for each message relayed.
"""

import asyncio
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from pgguard.wire.frames import HEADER_BYTES, ProtocolError, frame_size

MAX_LOGIN_MESSAGE_BYTES = 65_540  # as in Postgres
_READ_BYTES = 32_768  # more than a TLS record, so that OpenSSL never holds bytes back
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}
_KEEPALIVE_OPTIONS = [
    (getattr(socket, name), value) for name, value in _KEEPALIVE.items() if hasattr(socket, name)
]

Result = TypeVar("Result")


class Disconnected(Exception):
    def __init__(self, channel: "Channel", cause: str) -> None:
        super().__init__(cause)
        self.channel = channel


class Channel:
    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self.unread = b""
        self.route: tuple[int, Any] | None = None  # where it was dialled, if it was
        sock.setblocking(False)
        if sock.family != socket.AF_UNIX:
            with suppress(OSError):  # it may have been reset already; the first read will say so
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                for option, value in _KEEPALIVE_OPTIONS:
                    sock.setsockopt(socket.IPPROTO_TCP, option, value)

    @property
    def tls(self) -> ssl.SSLSocket | None:
        return self.socket if isinstance(self.socket, ssl.SSLSocket) else None

    async def peek(self) -> bytes:
        return await self._when_ready(lambda: self.socket.recv(1, socket.MSG_PEEK))

    def has_spoken(self) -> bool:
        """A readable socket is no proof, since TLS has messages of its own."""
        try:
            self.unread = self.unread or self.socket.recv(_READ_BYTES)
        except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
            return False
        except OSError as error:
            raise Disconnected(self, str(error)) from None
        return True

    async def read(self, count: int) -> bytes:
        while len(self.unread) < count:
            data = await self._when_ready(lambda: self.socket.recv(_READ_BYTES))
            if not data:
                raise Disconnected(self, "the connection was closed")
            self.unread += data
        data, self.unread = self.unread[:count], self.unread[count:]
        return data

    async def read_message(self) -> bytes:
        header = await self.read(HEADER_BYTES)
        size = frame_size(header, 0)
        if size > MAX_LOGIN_MESSAGE_BYTES:
            raise ProtocolError("a message during login is too long")
        return header + await self.read(size - HEADER_BYTES)

    async def write(self, data: bytes) -> None:
        rest = memoryview(data)

        def send() -> int:
            return self.socket.send(rest)

        while rest:
            rest = rest[await self._when_ready(send, writing=True) :]

    async def start_tls(self, context: ssl.SSLContext, server_name: str | None = None) -> None:
        if self.unread:
            # They would be taken as having come through TLS (CVE-2021-23214).
            raise ProtocolError("unencrypted bytes followed the request for TLS")
        try:
            self.socket = tls = context.wrap_socket(
                self.socket,
                server_side=server_name is None,
                server_hostname=server_name,
                do_handshake_on_connect=False,
            )
        except OSError as error:
            raise Disconnected(self, str(error)) from None
        await self._when_ready(tls.do_handshake)

    def close(self, last_words: bytes = b"") -> None:
        if last_words:
            with suppress(OSError):
                self.socket.send(last_words)
        if self.tls is not None and self.socket.fileno() >= 0:
            with suppress(OSError):  # it says goodbye, or Postgres would log a broken connection
                self.tls.unwrap()
        self.socket.close()

    async def _when_ready(self, call: Callable[[], Result], writing: bool = False) -> Result:
        while True:
            try:
                return call()
            except ssl.SSLWantReadError:
                await self._wait(writing=False)
            except ssl.SSLWantWriteError:
                await self._wait(writing=True)
            except BlockingIOError:
                await self._wait(writing)
            except OSError as error:
                raise Disconnected(self, str(error)) from None

    async def _wait(self, writing: bool) -> None:
        loop = asyncio.get_running_loop()
        ready = asyncio.Event()
        descriptor = self.socket.fileno()
        (loop.add_writer if writing else loop.add_reader)(descriptor, ready.set)
        try:
            await ready.wait()
        finally:
            (loop.remove_writer if writing else loop.remove_reader)(descriptor)


async def first_to_speak(*channels: Channel) -> Channel:
    """The first of them that has sent something, or has closed."""
    loop = asyncio.get_running_loop()
    while True:
        for channel in channels:
            if channel.has_spoken():
                return channel
        ready = asyncio.Event()
        descriptors = [channel.socket.fileno() for channel in channels]
        for descriptor in descriptors:
            loop.add_reader(descriptor, ready.set)
        try:
            await ready.wait()
        finally:
            for descriptor in descriptors:
                loop.remove_reader(descriptor)
