"""A loopback relay that puts a server at a distance, and counts the round trips to it."""

import socket
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from queue import SimpleQueue
from typing import Final

from pgguard.demo.postgres import HOST

COUNTING_DELAY: Final = 0.01
_READ_BYTES: Final = 1 << 18


class DistantLink(AbstractContextManager["DistantLink"]):
    """Relays `port` to the server, and holds each reply for `delay` seconds.

        with DistantLink(server.port) as link:  # point the proxy, or a client, to link.url
            trips = link.count(lambda: connection.execute("SELECT 1"))

    Requests are one round trip until a reply has been delivered, however they were cut up.
    """

    def __init__(self, server_port: int, delay: float = COUNTING_DELAY) -> None:
        self._server_port = server_port
        self._delay = delay
        self._listener = socket.create_server((HOST, 0), backlog=256)
        self.port: int = self._listener.getsockname()[1]
        self.url = f"postgresql://{HOST}:{self.port}"
        self._connections: list[_Connection] = []
        self._closed = False
        self._acceptor = _start(self._accept)

    def __exit__(self, *_: object) -> None:
        self._closed = True
        socket.create_connection((HOST, self.port)).close()  # which wakes the acceptor
        self._acceptor.join()
        self._listener.close()
        for connection in self._connections:
            connection.cut()

    def count(self, action: Callable[[], object], attempts: int = 3) -> int:
        """The fewest round trips that the action takes. It runs `attempts` times.

        A sender that is held up for longer than the delay seems to have waited for a reply. So a
        busy machine can only add to a count, and so does a first run that prepares something.
        """
        counts = []
        for _ in range(attempts):
            before = self._round_trips()
            action()
            counts.append(self._round_trips() - before)
        return min(counts)

    def _round_trips(self) -> int:
        return sum(connection.answered for connection in self._connections)

    def _accept(self) -> None:
        while True:
            client, _ = self._listener.accept()
            server = socket.socket()
            if not self._closed and server.connect_ex((HOST, self._server_port)) == 0:
                self._connections.append(_Connection(client, server, self._delay))
                continue
            client.close()
            server.close()
            if self._closed:
                return


class _Connection:
    def __init__(self, client: socket.socket, server: socket.socket, delay: float) -> None:
        self.answered = 0  # the last round trip of which a reply has been delivered
        self._asked = 0
        self._client = client
        self._server = server
        self._delay = delay
        self._replies: SimpleQueue[tuple[float, int, bytes]] = SimpleQueue()
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._readers = [_start(self._pass_requests), _start(self._hold_replies)]
        _start(self._deliver_replies)

    def cut(self) -> None:
        for end in (self._client, self._server):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _pass_requests(self) -> None:
        with suppress(OSError):
            while data := self._client.recv(_READ_BYTES):
                self._asked = self.answered + 1
                self._server.sendall(data)
        with suppress(OSError):
            self._server.shutdown(socket.SHUT_WR)

    def _hold_replies(self) -> None:
        with suppress(OSError):
            while data := self._server.recv(_READ_BYTES):
                self._replies.put((time.monotonic() + self._delay, self._asked, data))
        self._replies.put((0, 0, b""))

    def _deliver_replies(self) -> None:
        with suppress(OSError):
            while (reply := self._replies.get())[2]:
                due, trip, data = reply
                time.sleep(max(due - time.monotonic(), 0))
                self.answered = trip
                self._client.sendall(data)
        self.cut()
        for reader in self._readers:
            reader.join()
        self._client.close()
        self._server.close()


def _start(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread
