"""A loopback TCP relay that a test can cut or silence, on either side of the proxy.

    with Link(postgres.port) as link:  # then connect, or point the proxy, to link.port
        trap = link.cut_at(b"COMMIT", TO_SERVER, "after")
        ...
        trap.wait()

`cut` and `silence` hit every open connection at once. A trap springs once, on the first
connection to carry its bytes. Later connections work, unless `refusing` is set.
"""

import socket
import threading
from contextlib import suppress

TO_SERVER = "to_server"
TO_CLIENT = "to_client"
PATIENCE = 30


class Trap:
    """`when` says how much gets across first.

    "before": all up to the marker, so the message that holds it never arrives whole.
    "through": that, and the marker.
    "after": all that was sent along with the marker. No answer to it gets back.
    """

    def __init__(self, marker, direction, when, skip, *, cuts):
        assert direction in (TO_SERVER, TO_CLIENT)
        assert when in ("before", "through", "after")
        self.marker = marker
        self.direction = direction
        self.when = when
        self.skip = skip
        self.cuts = cuts
        self.sprung = threading.Event()

    def wait(self):
        assert self.sprung.wait(PATIENCE), f"{self.marker!r} never passed {self.direction}"

    def bytes_to_pass(self, earlier, data):
        """How much of `data` passes before the fault, or None if the trap does not spring."""
        carried = earlier[max(0, len(earlier) - len(self.marker) + 1) :]
        start = -1
        while (start := (carried + data).find(self.marker, start + 1)) >= 0:
            if self.skip:
                self.skip -= 1
                continue
            before = start - len(carried)
            passing = {"before": before, "through": before + len(self.marker), "after": len(data)}
            return max(0, passing[self.when])
        return None


class Connection:
    def __init__(self, client, server):
        self.sockets = (client, server)
        self.flowing = threading.Event()
        self.flowing.set()
        self.is_cut = False
        self.open_directions = 2

    def cut(self):
        self.is_cut = True
        for end in self.sockets:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        self.flowing.set()


class Link:
    """Relays 127.0.0.1:`port` to 127.0.0.1:`target_port`, which may be changed at any time."""

    def __init__(self, target_port):
        self.target_port = target_port
        self.refusing = False
        self._lock = threading.Lock()
        self._connections = set()
        self._traps = []
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        self.port = self._listener.getsockname()[1]
        self._closed = False
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def cut(self):
        """Close both ends of every connection."""
        for connection in self._open_connections():
            connection.cut()

    def silence(self):
        """Hold back every connection's bytes, and the news that an end has closed."""
        for connection in self._open_connections():
            connection.flowing.clear()

    def resume(self):
        """Deliver what silence held back."""
        for connection in self._open_connections():
            connection.flowing.set()

    def cut_at(self, marker, direction, when="before", *, skip=0):
        """Cut the connection that carries `marker`, once it has been seen `skip` times."""
        return self._arm(Trap(marker, direction, when, skip, cuts=True))

    def silence_at(self, marker, direction, when="before", *, skip=0):
        return self._arm(Trap(marker, direction, when, skip, cuts=False))

    def disarm(self):
        with self._lock:
            self._traps.clear()

    def close(self):
        if self._closed:
            return
        self._closed = True
        # Closing a listener does not wake a thread that waits on it, but a connection does.
        socket.create_connection(("127.0.0.1", self.port)).close()
        self._acceptor.join()
        self._listener.close()
        self.cut()

    def _arm(self, trap):
        with self._lock:
            self._traps.append(trap)
        return trap

    def _open_connections(self):
        with self._lock:
            return list(self._connections)

    def _accept(self):
        while True:
            client, _ = self._listener.accept()
            if self._closed:
                client.close()
                return
            server = socket.socket()
            if self.refusing or server.connect_ex(("127.0.0.1", self.target_port)):
                client.close()
                server.close()
                continue
            connection = Connection(client, server)
            with self._lock:
                self._connections.add(connection)
            for route in ((client, server, TO_SERVER), (server, client, TO_CLIENT)):
                route[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._pump, args=(connection, *route), daemon=True).start()

    def _pump(self, connection, source, sink, direction):
        earlier = b""
        with suppress(OSError):
            while data := source.recv(65536):
                connection.flowing.wait()
                rest = self._spring(connection, sink, direction, earlier, data)
                if connection.is_cut:
                    break
                sink.sendall(rest)
                earlier = (earlier + data)[-256:]
        connection.flowing.wait()
        connection.cut()
        with self._lock:
            connection.open_directions -= 1
            if not connection.open_directions:
                self._connections.discard(connection)
                source.close()
                sink.close()

    def _spring(self, connection, sink, direction, earlier, data):
        """Spring the first trap that `data` sets off. Returns what is still to be delivered."""
        with self._lock:
            for trap in self._traps:
                if trap.direction != direction:
                    continue
                if (passing := trap.bytes_to_pass(earlier, data)) is not None:
                    self._traps.remove(trap)
                    break
            else:
                return data
        connection.flowing.clear()
        with suppress(OSError):
            sink.sendall(data[:passing])
        if trap.cuts:
            connection.cut()
        trap.sprung.set()
        connection.flowing.wait()
        return data[passing:]
