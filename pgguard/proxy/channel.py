"""A connection while it logs in, read and written with await.

It works on the bare socket, which `Link` takes over afterwards: asyncio's transports cost a third
more CPU for each message relayed.
"""

import asyncio
import errno
import os
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from pgguard.wire.frames import HEADER_BYTES, ProtocolError, frame_size

MAX_LOGIN_MESSAGE_BYTES = 65_540  # as in Postgres
_READ_BYTES = 32_768  # more than a TLS record, so that OpenSSL never holds bytes back
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}
_TCP_OPTIONS = [
    (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    *(
        (socket.IPPROTO_TCP, getattr(socket, name), value)
        for name, value in _KEEPALIVE.items()
        if hasattr(socket, name)
    ),
]
_NOT_NOW = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)

Result = TypeVar("Result")


class Disconnected(Exception):
    def __init__(self, channel: "Channel", cause: str) -> None:
        super().__init__(cause)
        self.channel = channel


class Channel:
    def __init__(self, sock: socket.socket, is_tcp: bool = True) -> None:
        self.socket = sock
        self.tls: ssl.SSLSocket | None = None
        self.unread = b""
        self.route: tuple[int, Any] | None = None  # where it was dialled, if it was
        self._loop = asyncio.get_running_loop()
        self._descriptor = sock.fileno()
        self._is_watched = False
        self._waiter: asyncio.Future[None] | None = None
        self._awaits_answer = False
        sock.setblocking(False)
        if is_tcp:
            try:
                for level, option, value in _TCP_OPTIONS:
                    sock.setsockopt(level, option, value)
            except OSError:  # it may have been reset already; the first read will say so
                pass

    async def connect(self, route: tuple[int, Any]) -> None:
        """Raises OSError."""
        self.route = route
        failure = self.socket.connect_ex(route[1])
        if failure == errno.EINPROGRESS:
            try:
                self.socket.getpeername()  # a server on this machine has accepted already
                return
            except OSError:
                await self._writable()
                failure = self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if failure:
            raise OSError(failure, os.strerror(failure))

    async def peek(self) -> bytes:
        return await self._when_ready(lambda: self.socket.recv(1, socket.MSG_PEEK))

    def _has_spoken(self) -> bool:
        """A readable socket is no proof, since TLS has messages of its own."""
        try:
            self.unread = self.unread or self.socket.recv(_READ_BYTES)
        except _NOT_NOW:
            return False
        except OSError as error:
            raise Disconnected(self, str(error)) from None
        return True

    async def read(self, count: int) -> bytes:
        while len(self.unread) < count:
            await self._read_more()
        data, self.unread = self.unread[:count], self.unread[count:]
        return data

    async def read_message(self) -> bytes:
        while (message := self.take_message()) is None:
            await self._read_more()
        return message

    def take_message(self) -> bytes | None:
        """The next message, if all of it has been read."""
        unread = self.unread
        if len(unread) < HEADER_BYTES:
            return None
        size = frame_size(unread, 0)
        if size > MAX_LOGIN_MESSAGE_BYTES:
            raise ProtocolError("a message during login is too long")
        if size > len(unread):
            return None
        self.unread = unread[size:]
        return unread[:size]

    async def _read_more(self) -> None:
        if self._awaits_answer:  # trying at once would only raise
            self._awaits_answer = False
            await self._readable()
        try:
            data = self.socket.recv(_READ_BYTES)
        except _NOT_NOW:
            data = await self._when_ready(partial(self.socket.recv, _READ_BYTES))
        except OSError as error:
            raise Disconnected(self, str(error)) from None
        if not data:
            raise Disconnected(self, "the connection was closed")
        self.unread += data

    async def write(self, data: bytes) -> None:
        while data:
            try:
                sent = self.socket.send(data)
            except _NOT_NOW:
                sent = await self._when_ready(partial(self.socket.send, data), writing=True)
            except OSError as error:
                raise Disconnected(self, str(error)) from None
            data = data[sent:]
        self._awaits_answer = True

    async def start_tls(self, context: ssl.SSLContext, server_name: str | None = None) -> None:
        if self.unread:
            # They would be taken as having come through TLS (CVE-2021-23214).
            raise ProtocolError("unencrypted bytes followed the request for TLS")
        try:
            self.socket = self.tls = tls = context.wrap_socket(
                self.release(),
                server_side=server_name is None,
                server_hostname=server_name,
                do_handshake_on_connect=False,
            )
        except OSError as error:
            raise Disconnected(self, str(error)) from None
        await self._when_ready(tls.do_handshake)

    def release(self) -> socket.socket:
        """The socket, for another owner to watch."""
        if self._is_watched:
            self._is_watched = False
            self._loop.remove_reader(self._descriptor)
        return self.socket

    def close(self, last_words: bytes = b"") -> None:
        self.release()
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
                await self._readable()
            except ssl.SSLWantWriteError:
                await self._writable()
            except BlockingIOError:
                await (self._writable() if writing else self._readable())
            except OSError as error:
                raise Disconnected(self, str(error)) from None

    def _readable(self, waiter: asyncio.Future[None] | None = None) -> asyncio.Future[None]:
        """The socket stays watched between waits, since each change takes several system calls."""
        self._waiter = waiter = waiter or self._loop.create_future()
        if not self._is_watched:
            self._is_watched = True
            self._loop.add_reader(self._descriptor, self._on_readable)
        return waiter

    def _on_readable(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter is None:  # nobody is reading, and it would stay readable
            self.release()
        elif not waiter.done():
            waiter.set_result(None)

    async def _writable(self) -> None:
        ready = asyncio.Event()
        self._loop.add_writer(self._descriptor, ready.set)
        try:
            await ready.wait()
        finally:
            self._loop.remove_writer(self._descriptor)

    async def speaks_before(self, other: "Channel") -> bool:
        """Waits until one of the two has sent something, or has closed."""
        while not self._has_spoken():
            if other._has_spoken():
                return False
            await other._readable(self._readable())
        return True
