"""A real PgBouncer between pgguard and the test server."""

import os
import signal
from contextlib import ExitStack, contextmanager

from pgguard.demo.bank import AGENT
from pgguard.demo.postgres import HOST, free_port
from pgguard.demo.processes import Child, Folder
from support import program, wait_until

# With server_round_robin, each transaction gets the server connection that has waited longest.
CONFIG = """
[databases]
* = host={host} port={server_port}
alias = host={host} port={server_port} dbname=bank

[pgbouncer]
listen_addr = {host}
listen_port = {port}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = {folder}/users.txt
pool_mode = {mode}
server_round_robin = 1
ignore_startup_parameters = extra_float_digits
"""


@contextmanager
def start_pgbouncer(server, mode):
    """Gives its port."""
    command = [program("pgbouncer")]
    if os.geteuid() == 0:  # it refuses to run as root
        command += ["--user", "nobody"]
    with ExitStack() as cleanup:
        folder = Folder()
        cleanup.callback(folder.remove)
        folder.path.chmod(0o711)
        port = free_port()
        (folder.path / "users.txt").write_text(f'"{AGENT}" "{server.password(AGENT)}"\n')
        config, log = folder.path / "pgbouncer.ini", folder.path / "log"
        values = {"host": HOST, "server_port": server.port, "port": port, "mode": mode}
        config.write_text(CONFIG.format(folder=folder.path, **values))
        child = Child([*command, config], log, signal.SIGKILL)
        cleanup.callback(child.kill)
        wait_until(lambda: not child.running or "process up" in log.read_text(), "PgBouncer")
        assert child.running, log.read_text()
        yield port
