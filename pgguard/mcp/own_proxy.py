"""The proxy that `pgguard mcp --upstream` runs for itself, as a child process."""

import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Final
from urllib.parse import quote, urlencode

from psycopg import pq
from psycopg.conninfo import make_conninfo

from pgguard.wire import conninfo

HOST: Final = "127.0.0.1"
RESTART_SECONDS: Final = 1.0
START_SECONDS: Final = 45  # that a login waits for the proxy, on a busy machine
_BAD_USAGE: Final = 2
_LOGIN: Final = ("user", "password", "dbname", "options", "application_name")
_PLACE: Final = ("host", "port", "service", "passfile")
# The listening socket comes as standard output, and is passed on as systemd would. Standard input
# is a pipe that closes when this process ends, however it does; the proxy's group then ends too.
_LAUNCHER: Final = """
exec 3>&1 4<&0 >&2 </dev/null
{ read -r _ <&4; kill 0; } 3>&- &
export LISTEN_PID=$$ LISTEN_FDS=1
exec "$@" 4<&-
"""


def split_dsn(dsn: str) -> tuple[str, dict[str, str]]:
    """The server's URL for the proxy, and the login for its client. Raises ValueError."""
    given = conninfo.parse(dsn, "postgresql://USER@HOST:PORT/DATABASE")
    if unknown := given.keys() - {*_LOGIN, *_PLACE, *conninfo.VARIABLES}:
        raise ValueError(f"the proxy cannot pass on {', '.join(sorted(unknown))}")
    # libpq fills in its variables, service file and password file before it sends anything.
    pending = pq.PGconn.connect_start(dsn.encode())
    found = {each.keyword.decode(): each.val.decode() for each in pending.info if each.val}
    if password := pending.password:
        found["password"] = password.decode()
    pending.finish()

    if any(host[:1] in ("", "/", "@") for host in found.get("host", "").split(",")):
        raise ValueError(
            "name a TCP host, such as localhost: through a Unix socket, peer authentication would"
            " let anyone on this machine use the proxy as you"
        )
    options = {name: found[name] for name in ("host", "port", *conninfo.VARIABLES) if name in found}
    url = f"postgresql://?{urlencode(options, quote_via=quote)}"
    conninfo.parse_url(url)
    return url, {name: found[name] for name in _LOGIN if name in found}


class OwnProxy:
    """Clients can connect at once: they queue while the proxy starts, or starts again."""

    def __init__(self, upstream: str, policy: Path, on_bad_usage: Callable[[], None]) -> None:
        self._socket = socket.create_server((HOST, 0))
        self._command = [sys.executable, "-P", "-m", "pgguard", "serve", "--upstream", upstream]
        self._command += ["--policy", str(policy.absolute()), "--metrics", f"{HOST}:0"]
        self._on_bad_usage = on_bad_usage
        threading.Thread(target=self._supervise, args=[self._start()], daemon=True).start()

    def dsn_for(self, login: dict[str, str]) -> str:
        """It overrides each variable that was meant for the way to the server."""
        return make_conninfo(
            host=HOST,
            hostaddr=HOST,
            port=self._socket.getsockname()[1],
            connect_timeout=START_SECONDS,
            sslmode="disable",
            sslrootcert="",
            gssencmode="disable",
            target_session_attrs="any",
            **login,
        )

    def _start(self) -> subprocess.Popen[bytes]:
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("PGGUARD_TLS_")}
        return subprocess.Popen(
            ["/bin/sh", "-c", _LAUNCHER, "pgguard", *self._command],
            stdin=subprocess.PIPE,
            stdout=self._socket.fileno(),
            env={"PGGUARD_LOG_LEVEL": "warning", **inherited},
            start_new_session=True,
        )

    def _supervise(self, process: subprocess.Popen[bytes]) -> None:
        while process.wait() != _BAD_USAGE:
            process.communicate()  # closes the pipe
            time.sleep(RESTART_SECONDS)
            process = self._start()
        self._on_bad_usage()
