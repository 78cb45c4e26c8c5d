"""A throwaway Postgres server."""

import os
import pwd
import secrets
import shutil
import signal
import socket
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Final
from urllib.parse import quote, urlencode

import psycopg
from psycopg import sql

from pgguard.demo.binaries import SETTING, find_binaries
from pgguard.demo.processes import Child, Folder, LaunchError, wait_for

HOST: Final = "127.0.0.1"
SUPERUSER: Final = "postgres"
PORT_ATTEMPTS: Final = 5
SETTINGS: Final = {
    "listen_addresses": HOST,
    "fsync": "off",
    "full_page_writes": "off",
    "shared_buffers": "32MB",
    "jit": "off",
    "timezone": "UTC",
}


def free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        port: int = probe.getsockname()[1]
        return port


class Postgres(AbstractContextManager["Postgres"]):
    """Listens on loopback and on a Unix socket in `folder`; roles log in by SCRAM.

        with Postgres(settings={"max_connections": 300}) as server:
            server.execute("CREATE DATABASE shop")

    `hba` lines come before the default rules. `tls` is a certificate file and its key file.
    """

    def __init__(
        self,
        *,
        settings: Mapping[str, object] | None = None,
        hba: Sequence[str] = (),
        tls: tuple[Path, Path] | None = None,
    ) -> None:
        try:
            self.binaries = find_binaries()
        except FileNotFoundError as error:
            raise LaunchError(str(error)) from None
        self.port = 0
        self._passwords: dict[str, str] = {}
        self._account = _server_account()
        self._child: Child | None = None
        self._folder = Folder()
        self.folder = self._folder.path
        self.log_file = self.folder / "postgres.log"
        self._data = self.folder / "data"
        self._settings = {**SETTINGS, "unix_socket_directories": self.folder, **(settings or {})}
        try:
            self._initialise(hba, tls)
            self._start_on_free_port()
            self._set_password("ALTER", SUPERUSER, "")
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def url(self) -> str:
        """For `pgguard serve --upstream`."""
        return f"postgresql://{HOST}:{self.port}"

    @property
    def socket_url(self) -> str:
        return f"postgresql://{quote(str(self.folder), safe='')}:{self.port}"

    @property
    def version(self) -> int:
        """The major version."""
        return int((self._data / "PG_VERSION").read_text())

    @property
    def running(self) -> bool:
        return self._child is not None and self._child.running

    def password(self, role: str) -> str:
        return self._passwords[role]

    def dsn(self, database: str, user: str, port: int | None = None, **parameters: object) -> str:
        """A URL with the role's password. `port` names a proxy in front of this server."""
        password = str(parameters.pop("password", self._passwords.get(user, "")))
        login = quote(user, safe="") + (f":{quote(password, safe='')}" if password else "")
        query = f"?{urlencode(parameters, quote_via=quote)}" if parameters else ""
        return f"postgresql://{login}@{HOST}:{port or self.port}/{quote(database, safe='')}{query}"

    def connect(self, database: str = "postgres") -> psycopg.Connection[Any]:
        """As the superuser, in autocommit, by a route that no `hba` line can close."""
        return psycopg.connect(
            host=str(self.folder), port=self.port, user=SUPERUSER, dbname=database, autocommit=True
        )

    def execute(self, statement: str | sql.Composed, database: str = "postgres") -> None:
        with self.connect(database) as connection:
            connection.execute(statement)

    def create_role(self, name: str, attributes: str = "") -> None:
        """A role that can log in, with a random password. `attributes` is SQL."""
        self._set_password("CREATE", name, f"LOGIN {attributes}")

    def start(self) -> None:
        """Start again, on the same port, after `stop` or `crash`."""
        flags = [f"--{name}={value}" for name, value in self._settings.items()]
        child = self._run("postgres", "-D", self._data, "-p", str(self.port), *flags)
        wait_for(lambda: not child.running or self._accepts_connections(), "Postgres to start")
        if not child.running:
            child.wait()
            raise self._failure("Postgres did not start")

    def stop(self) -> None:
        """A fast shutdown: open transactions are rolled back, and clients get 57P01."""
        if self._child:
            self._child.stop(signal.SIGINT)

    def crash(self) -> None:
        """An immediate shutdown, with no checkpoint: the next start replays the WAL."""
        if self._child:
            self._child.kill()

    def restart(self) -> None:
        self.stop()
        self.start()

    def close(self) -> None:
        self.crash()
        self._folder.remove()

    def _initialise(self, hba: Sequence[str], tls: tuple[Path, Path] | None) -> None:
        self._hand_over(self.folder)
        flags = ["--no-sync", "--encoding=UTF8", "--locale=C", "--auth=reject"]
        if self._run("initdb", "-D", self._data, "-U", SUPERUSER, *flags).wait() != 0:
            raise self._failure("initdb failed")
        # Only this account and root can enter the folder that holds the socket.
        rules = [f"local all {SUPERUSER} trust", *hba]
        rules += ["local all all scram-sha-256", "host all all 127.0.0.0/8 scram-sha-256"]
        (self._data / "pg_hba.conf").write_text("\n".join(rules) + "\n")
        if tls:
            self._settings["ssl"] = "on"
            for source, name in zip(tls, ("server.crt", "server.key"), strict=True):
                copy = shutil.copyfile(source, self._data / name)
                copy.chmod(0o600)
                self._hand_over(copy)

    def _start_on_free_port(self) -> None:
        for attempts_left in reversed(range(PORT_ATTEMPTS)):
            self.port = free_port()
            try:
                self.start()
                break
            except LaunchError as error:
                # Another process can take the port between the probe and the server's bind.
                if not attempts_left or "could not bind" not in str(error):
                    raise

    def _set_password(self, verb: str, role: str, attributes: str) -> None:
        password = secrets.token_hex(8)
        template = sql.SQL("{} ROLE {} PASSWORD {} {}")
        self.execute(
            template.format(sql.SQL(verb), sql.Identifier(role), password, sql.SQL(attributes))
        )
        self._passwords[role] = password

    def _run(self, program: str, *arguments: str | Path) -> Child:
        identity: dict[str, object] = {}
        if account := self._account:
            identity = {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}
        try:
            self._child = Child(
                [self.binaries / program, *arguments],
                self.log_file,
                signal.SIGQUIT,
                cwd=self.folder,
                env={**os.environ, "LC_ALL": "C"},
                **identity,
            )
        except PermissionError:
            raise LaunchError(
                f"Postgres does not run as root, and other accounts cannot use {self.binaries}:"
                f" set {SETTING} to a folder that they can read"
            ) from None
        return self._child

    def _hand_over(self, path: Path) -> None:
        if self._account:
            os.chown(path, self._account.pw_uid, self._account.pw_gid)

    def _accepts_connections(self) -> bool:
        try:
            self.connect().close()
        except psycopg.OperationalError:
            return False
        return True

    def _failure(self, what: str) -> LaunchError:
        last_lines = self.log_file.read_text(errors="replace").splitlines()[-8:]
        return LaunchError("\n".join([f"{what}:", *last_lines]))


def _server_account() -> pwd.struct_passwd | None:
    """Postgres refuses to run as root."""
    if os.geteuid() != 0:
        return None
    try:
        return pwd.getpwnam("postgres")
    except KeyError:
        return pwd.getpwnam("nobody")
