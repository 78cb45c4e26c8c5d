"""The socket that clients connect to."""

import asyncio
import os
import socket
from collections.abc import Callable

import structlog

from pgguard.proxy.settings import Address, SettingError

BACKLOG = 4096
_ACCEPTS_PER_TURN = 64
_PAUSE_SECONDS = 0.5
_FIRST_INHERITED_DESCRIPTOR = 3

log = structlog.get_logger()


class Listener:
    def __init__(
        self, address: Address, reuse_port: bool, on_client: Callable[[socket.socket, str], None]
    ) -> None:
        self._on_client = on_client
        self._inherited = os.environ.get("LISTEN_PID") == str(os.getpid())
        try:
            self._socket = _inherit() if self._inherited else _bind(address, reuse_port)
        except OSError as error:
            raise SettingError(f"cannot listen on {address}: {error.strerror or error}") from None
        self._socket.setblocking(False)
        self.address = Address(*self._socket.getsockname()[:2])

    def start(self) -> None:
        if self._socket.fileno() >= 0:
            asyncio.get_running_loop().add_reader(self._socket.fileno(), self._accept)

    def close(self) -> None:
        # Connections that are queued on a socket of our own would be reset with it.
        if not self._inherited:
            self._accept(BACKLOG)
        asyncio.get_running_loop().remove_reader(self._socket.fileno())
        self._socket.close()

    def _accept(self, most: int = _ACCEPTS_PER_TURN) -> None:
        for _ in range(most):
            try:
                client, peer = self._socket.accept()
            except BlockingIOError:
                return
            except ConnectionAbortedError:
                continue
            except OSError as error:  # out of descriptors or memory: retrying at once would spin
                log.error("accept_failed", cause=error.strerror)
                loop = asyncio.get_running_loop()
                loop.remove_reader(self._socket.fileno())
                loop.call_later(_PAUSE_SECONDS, self.start)
                return
            self._on_client(client, peer[0])


def _inherit() -> socket.socket:
    sock = socket.socket(fileno=_FIRST_INHERITED_DESCRIPTOR)
    if os.environ.get("LISTEN_FDS") != "1" or sock.family == socket.AF_UNIX:
        raise SettingError("socket activation must pass exactly one TCP socket")
    sock.set_inheritable(False)
    return sock


def _bind(address: Address, reuse_port: bool) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    return socket.create_server(
        (address.host, address.port),
        family=family,
        backlog=BACKLOG,
        reuse_port=reuse_port,
        dualstack_ipv6=address.host == "::",
    )
