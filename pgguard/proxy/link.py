"""One socket of a logged-in session: reads on demand, and writes with a buffer behind it."""

import socket
import ssl
from asyncio import AbstractEventLoop, TimerHandle
from collections import deque
from collections.abc import Callable
from typing import Final

from pgguard.proxy import descriptors

_RECEIVE: Final = descriptors.receive
_SEND: Final = descriptors.send
_TLS_READ_BYTES: Final = 32_768  # more than a record, so that OpenSSL never holds bytes back
HIGH_WATER_BYTES: Final = 262_144
LINGER_SECONDS: Final = 10.0
_LAST_READS: Final = 64
_NOT_NOW: Final = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Link:
    def __init__(
        self,
        loop: AbstractEventLoop,
        sock: socket.socket,
        on_readable: Callable[[], None],
        on_drained: Callable[[], None],
    ) -> None:
        self._loop = loop
        self._socket = sock
        self.descriptor = sock.fileno()
        self._tls = sock if isinstance(sock, ssl.SSLSocket) else None
        self._on_readable: Callable[[], None] | None = on_readable
        self._on_drained: Callable[[], None] | None = on_drained
        self._reading = False
        self._backlog: deque[memoryview] | None = None
        self._linger: TimerHandle | None = None
        self.backlog_bytes = 0
        self.broken = False

    def is_full(self) -> bool:
        return self.backlog_bytes > HIGH_WATER_BYTES

    def is_flowing(self) -> bool:
        return self._reading and self._backlog is None and not self.broken

    def set_reading(self, reading: bool) -> None:
        if reading == self._reading:
            return
        self._reading = reading
        if not reading:
            self._loop.remove_reader(self.descriptor)
        elif self._on_readable is not None:
            self._loop.add_reader(self.descriptor, self._on_readable)

    def read(self) -> bytes | None:
        """None when there is nothing yet; empty at the end, which `broken` says was abrupt."""
        try:
            tls = self._tls
            return _RECEIVE(self.descriptor) if tls is None else tls.recv(_TLS_READ_BYTES)
        except _NOT_NOW:
            return None
        except OSError:
            self.broken = True
            return b""

    def read_out(self) -> None:
        """Deliver what is left on a socket that its peer has reset."""
        for _ in range(_LAST_READS):
            if self._reading and self._on_readable is not None:
                self._on_readable()

    def write(self, data: bytes) -> None:
        if self.broken or not len(data):
            return
        if self._backlog is not None:
            self._backlog.append(memoryview(data))
            self.backlog_bytes += len(data)
            return
        sent = self._try_send(data)
        if sent < len(data) and not self.broken:
            self._backlog = deque([memoryview(data)[sent:]])
            self.backlog_bytes = len(data) - sent
            self._loop.add_writer(self.descriptor, self._on_writable)

    def _try_send(self, data: bytes | memoryview) -> int:
        try:
            tls = self._tls
            return _SEND(self.descriptor, data) if tls is None else tls.send(data)
        except _NOT_NOW:
            return 0
        except OSError:
            self.broken = True
            return 0

    def _on_writable(self) -> None:
        backlog = self._backlog
        while backlog and not self.broken:
            sent = self._try_send(backlog[0])
            if not sent:
                break
            self.backlog_bytes -= sent
            if sent < len(backlog[0]):
                backlog[0] = backlog[0][sent:]
            else:
                backlog.popleft()
        if self.broken or not backlog:
            self._drop_backlog()
        if self._on_drained is not None:
            self._on_drained()
        elif self._backlog is None:
            self._close_now()

    def _drop_backlog(self) -> None:
        if self._backlog is not None:
            self._loop.remove_writer(self.descriptor)
            self._backlog = None
            self.backlog_bytes = 0

    def close(self, linger: bool) -> None:
        """With `linger`, what is buffered gets a while longer to go out."""
        self.set_reading(False)
        self._on_readable = self._on_drained = None
        if linger and self._backlog is not None:
            self._linger = self._loop.call_later(LINGER_SECONDS, self._close_now)
        else:
            self._close_now()

    def _close_now(self) -> None:
        if self._linger is not None:
            self._linger.cancel()
            self._linger = None
        self._drop_backlog()
        self.broken = True  # its descriptor may soon be another session's
        self._socket.close()
