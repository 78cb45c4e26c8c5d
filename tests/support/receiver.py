"""A webhook's receiver on loopback. It can also stand in for an HTTP proxy."""

import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

HANG_UP = None


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"] or 0))
        self.server.paths.append(self.path)
        self.server.received.append((self.headers, body))
        status = self.server.statuses.pop(0) if self.server.statuses else 200
        if status is not HANG_UP:
            self.send_response(status)
            if self.server.retry_after:
                self.send_header("Retry-After", self.server.retry_after)
            self.end_headers()

    do_CONNECT = do_POST

    def log_message(self, *_):
        pass


@contextmanager
def receiving():
    """Answers with each of `statuses`, and then with 200. `received` has headers and bodies."""
    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.received, server.paths, server.statuses, server.retry_after = [], [], [], ""
        server.url = f"http://127.0.0.1:{server.server_port}/secret-path"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def forget_http_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
