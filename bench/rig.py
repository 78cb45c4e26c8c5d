"""A throwaway Postgres with pgbench's tables, and fresh proxies in front of it."""

import os
import shutil
import signal
import socket
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psycopg
import trustme

from pgguard.demo.postgres import HOST, Postgres, free_port
from pgguard.demo.processes import Child, Folder, LaunchError, wait_for
from pgguard.schema.admin import install

NAME = "bench"  # of the role and of the database
SESSIONS = 1_000
USUAL_CONNECTIONS = 100  # Postgres's default
MANY_CONNECTIONS = SESSIONS + 100
SCALE = 10
PGBOUNCER, PGGUARD, RELEASE = "PgBouncer", "pgguard", "release"

PGBOUNCER_INI = """
[databases]
* = host={host} port={upstream}
[pgbouncer]
listen_addr = {host}
listen_port = {port}
unix_socket_dir =
pool_mode = {pool_mode}
auth_type = scram-sha-256
auth_file = {users}
max_client_conn = {limit}
default_pool_size = {limit}
log_connections = 0
log_disconnections = 0
client_tls_sslmode = {sslmode}
server_tls_sslmode = {sslmode}
client_tls_cert_file = {pem}
client_tls_key_file = {pem}
"""


@dataclass(frozen=True)
class Target:
    """A running proxy."""

    name: str
    dsn: str
    pid: int
    port: int
    metrics_url: str = ""

    def connect(self) -> psycopg.Connection[Any]:
        return psycopg.connect(self.dsn, autocommit=True, prepare_threshold=None)


@dataclass(frozen=True)
class Rig:
    server: Postgres
    folder: Path
    builds: dict[str, str]  # the executable of PGGUARD, and of RELEASE if there is one
    pgbouncer_program: str
    rounds: int
    seconds: int
    size: float
    connections: int  # the server's max_connections

    def sized(self, full: int) -> int:
        return max(1, round(full * self.size))

    def pgbench(self, dsn: str, *arguments: str) -> str:
        return output_of([str(self.server.binaries / "pgbench"), *arguments, dsn])

    @contextmanager
    def pgguard(
        self,
        build: str = PGGUARD,
        *,
        tls: bool = False,
        policy: str = "",
        upstream: int = 0,
        flags: Sequence[str] = (),
    ) -> Iterator[Target]:
        """`policy` is the keys of one profile, and `upstream` a port in place of the server's."""
        port, metrics = free_port(), f"{HOST}:{free_port()}"
        sslmode = "require" if tls else "disable"
        command = [self.builds[build], "serve", "--listen", f"{HOST}:{port}"]
        url = f"postgresql://{HOST}:{upstream or self.server.port}?sslmode={sslmode}"
        command += ["--upstream", url, "--metrics", metrics, *flags]
        if tls:
            pem = str(self.folder / "server.pem")
            command += ["--tls-cert", pem, "--tls-key", pem]
        if policy:
            file = self.folder / f"{port}.toml"
            file.write_text(f'version = 1\n[[profile]]\nname = "{NAME}"\n{policy}')
            command += ["--policy", str(file)]
        with self._serving(command, port) as pid:
            dsn = self.server.dsn(NAME, NAME, port, sslmode=sslmode)
            yield Target(build, dsn, pid, port, f"http://{metrics}/metrics")

    @contextmanager
    def pgbouncer(
        self, *, tls: bool = False, upstream: int = 0, pool_mode: str = "session"
    ) -> Iterator[Target]:
        port = free_port()
        sslmode = "require" if tls else "disable"
        ini = self.folder / "pgbouncer.ini"
        ini.write_text(
            PGBOUNCER_INI.format(
                host=HOST,
                port=port,
                upstream=upstream or self.server.port,
                pool_mode=pool_mode,
                users=self.folder / "users.txt",
                limit=2 * SESSIONS,
                sslmode=sslmode,
                pem=self.folder / "server.pem",
            )
        )
        # Like Postgres, it will not run as root.
        account = ["--user", self.folder.owner()] if os.geteuid() == 0 else []
        with self._serving([self.pgbouncer_program, *account, str(ini)], port) as pid:
            yield Target(PGBOUNCER, self.server.dsn(NAME, NAME, port, sslmode=sslmode), pid, port)

    @contextmanager
    def _serving(self, command: Sequence[str], port: int) -> Iterator[int]:
        log = self.folder / f"{port}.log"
        child = Child(command, log, signal.SIGKILL)
        try:
            wait_for(lambda: not child.running or _listens(port), f"{command[0]} to listen")
            if not child.running:
                raise LaunchError(f"{command[0]} exited:\n{log.read_text()}")
            yield child.process.pid
        finally:
            child.stop(signal.SIGTERM)
        wait_for(self._has_room, "the proxy's sessions to end")

    def _has_room(self) -> bool:
        # PgBouncer may still hold its pool, which is small.
        with self.server.connect() as connection:
            query = "SELECT FROM pg_stat_activity WHERE usename = %s OFFSET 50"
            return connection.execute(query, [NAME]).rowcount == 0


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def output_of(command: Sequence[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != 0:
        raise LaunchError(f"{Path(command[0]).name} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def find_program(name: str, advice: str) -> str:
    program = shutil.which(name) or shutil.which(name, path="/usr/sbin")
    if program is None:
        raise LaunchError(f"found no {name}: {advice}")
    return program


@contextmanager
def start_rig(
    pgguard: str, release: str | None, rounds: int, seconds: int, size: float, connections: int
) -> Iterator[Rig]:
    builds = {PGGUARD: find_program(pgguard, "install it, or name it with --pgguard")}
    if release:
        builds[RELEASE] = find_program(release, "run scripts/install-release, or leave it out")
    pgbouncer = find_program("pgbouncer", "install it (apt install pgbouncer)")
    with ExitStack() as stack:
        folder = Folder()
        stack.callback(folder.remove)
        pem = folder.path / "server.pem"
        trustme.CA().issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(pem)
        settings = {"max_connections": connections, "shared_buffers": "256MB"}
        settings |= {"synchronous_commit": "off", "max_wal_size": "2GB"}
        server = stack.enter_context(Postgres(settings=settings, tls=(pem, pem)))
        shutil.chown(folder.path, server.folder.owner())
        rig = Rig(server, folder.path, builds, pgbouncer, rounds, seconds, size, connections)
        _create_database(rig)
        yield rig


def _create_database(rig: Rig) -> None:
    rig.server.create_role(NAME)
    rig.server.execute(f"CREATE DATABASE {NAME} OWNER {NAME}")
    rig.pgbench(rig.server.dsn(NAME, NAME), "--initialize", f"--scale={rig.sized(SCALE)}")
    with rig.server.connect(NAME) as connection:
        install(connection)
        connection.execute("CREATE UNLOGGED TABLE copied (id int, filler text)")
        connection.execute(f"ALTER TABLE copied OWNER TO {NAME}")
        # Given the verifier and not the password, PgBouncer derives no key at each login.
        query = "SELECT rolpassword FROM pg_authid WHERE rolname = %s"
        for (verifier,) in connection.execute(query, [NAME]):
            (rig.folder / "users.txt").write_text(f'"{NAME}" "{verifier}"\n')
