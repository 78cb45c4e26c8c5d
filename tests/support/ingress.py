"""A reverse proxy on loopback, which serves another server under a path."""

import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def ingress(url, prefix, *, strips=True, adds=None):
    """Gives its URL, with the prefix. It answers 404 outside that, and rewrites no reply."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if not f"{self.path}/".startswith(f"{prefix}/"):
                return self.send_error(404)
            path = self.path.removeprefix(prefix * strips) or "/"
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            with closing(HTTPConnection(url.removeprefix("http://"))) as server:
                server.request(self.command, path, body, dict(self.headers) | (adds or {}))
                reply = server.getresponse()
                self.send_response_only(reply.status)
                for header in reply.getheaders():
                    self.send_header(*header)
                self.end_headers()
                return self.wfile.write(reply.read())

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as front:
        threading.Thread(target=front.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{front.server_port}{prefix}"
        finally:
            front.shutdown()
