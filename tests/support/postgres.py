"""A fresh database for each test, and direct ways to see what it holds."""

import itertools
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import psycopg
import trustme

from pgguard.demo.bank import AGENT, create_bank
from pgguard.demo.postgres import HOST, SUPERUSER, Postgres
from pgguard.schema.admin import install

TEMPLATE = "bank"
SETTINGS = {"max_connections": 200, "max_prepared_transactions": 5, "autovacuum": "off"}

numbers = itertools.count(1)


def start_server(*, settings=None, **options):
    """A server on which `Database(server)` works. It takes the options of `Postgres`."""
    with ExitStack() as on_error:
        server = Postgres(settings={**SETTINGS, **(settings or {})}, **options)
        on_error.enter_context(server)
        server.create_role(AGENT)
        create_bank(server, TEMPLATE)
        server.execute(
            f"""
            ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT ALL ON TABLES TO {AGENT};
            ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT ALL ON SEQUENCES TO {AGENT};
            SET ROLE {AGENT};
            CREATE TABLE t (id int PRIMARY KEY)
            """,
            TEMPLATE,
        )
        on_error.pop_all()
    return server


class Endpoint:
    """A port at which the test's database answers: the server's own, or a proxy's."""

    host = HOST

    def __init__(self, db, port):
        self.db = db
        self.port = port

    @property
    def dsn(self):
        """A URL for the role `agent`, with its password."""
        return self.dsn_for()

    def dsn_for(self, user=AGENT, *, port=None, **parameters):
        """`dsn_for(role)`, `dsn_for(sslmode="require")`, `dsn_for(port=relay.port)`."""
        return self.db.server.dsn(self.db.name, user, port or self.port, **parameters)

    def connect(self, user=AGENT, *, autocommit=True, **parameters):
        """A psycopg connection, in autocommit unless told otherwise, closed after the test."""
        connection = psycopg.connect(self.dsn_for(user, **parameters), autocommit=autocommit)
        self.db.cleanup.callback(connection.close)
        return connection


class Database(Endpoint):
    """Holds the incidents' tables and `t(id int primary key)`, all owned by `agent`.

    `agent` is no superuser. It may create tables and schemas, and has every privilege on the
    tables that `execute` creates in `public`. `dsn` and `connect()` log in as `agent`, directly;
    `execute`, `rows`, `column` and `value` run as the superuser, directly.
    """

    user = AGENT

    def __init__(self, server):
        super().__init__(self, server.port)
        self.server = server
        self.name = f"test_{next(numbers):05}"
        self.password = server.password(AGENT)
        self.admin_dsn = self.dsn_for(SUPERUSER)
        self.cleanup = ExitStack()
        self._roles = []
        self._admin = None
        with server.connect() as connection:
            quickly = "STRATEGY FILE_COPY" * (connection.info.server_version >= 150000)
            connection.execute(f"CREATE DATABASE {self.name} TEMPLATE {TEMPLATE} {quickly}")
            connection.execute(f"GRANT CREATE ON DATABASE {self.name} TO {AGENT}")

    def execute(self, query, parameters=None):
        try:
            self._admin.execute("")
        except (AttributeError, psycopg.OperationalError):  # first use, or the server restarted
            self._admin = self.server.connect(self.name)
            self.cleanup.callback(self._admin.close)
        return self._admin.execute(query, parameters, prepare=False)

    def rows(self, query, parameters=None):
        return self.execute(query, parameters).fetchall()

    def column(self, query, parameters=None):
        return [row[0] for row in self.rows(query, parameters)]

    def value(self, query, parameters=None):
        (value,) = self.column(query, parameters)
        return value

    def ids(self):
        """What `t` holds, in order."""
        return self.column("SELECT id FROM t ORDER BY id")

    def balances(self):
        """[500, 0] to begin with."""
        return self.column("SELECT balance FROM accounts ORDER BY id")

    def sessions(self, user=AGENT):
        """The pg_stat_activity state of each of the role's connections to this database."""
        query = "SELECT state FROM pg_stat_activity WHERE datname = %s AND usename = %s ORDER BY 1"
        return self.column(query, [self.name, user])

    def blocked(self):
        """How many connections to this database are waiting for a lock."""
        query = "SELECT count(*) FROM pg_stat_activity WHERE datname = %s AND wait_event_type = %s"
        return self.value(query, [self.name, "Lock"])

    def create_role(self, attributes=""):
        """The name of a new role for `dsn_for` and `connect`: `create_role("IN ROLE agent")`."""
        name = f"role_{next(numbers):05}"
        self.server.create_role(name, attributes)
        self._roles.append(name)
        return name

    def install_ledger(self):
        with self.server.connect(self.name) as connection:
            # A third of its time. The tests of the command do check them.
            connection.execute("SET check_function_bodies = off")
            install(connection)

    def drop(self):
        self.cleanup.close()
        if not self.server.running:
            return
        with self.server.connect() as connection:
            prepared = "SELECT gid FROM pg_prepared_xacts WHERE database = %s"
            for (gid,) in connection.execute(prepared, [self.name]).fetchall():
                self.execute(psycopg.sql.SQL("ROLLBACK PREPARED {}").format(gid))
            self.cleanup.close()
            connection.execute(f"DROP DATABASE IF EXISTS {self.name} WITH (FORCE)")
            for role in self._roles:
                connection.execute(f"DROP ROLE IF EXISTS {role}")


@dataclass(frozen=True)
class Certificates:
    """PEM files: an authority, and its certificate for localhost and 127.0.0.1."""

    ca: Path
    cert: Path
    key: Path

    @classmethod
    def issue(cls, folder):
        files = cls(folder / "ca.pem", folder / "cert.pem", folder / "key.pem")
        authority = trustme.CA()
        leaf = authority.issue_cert("localhost", HOST)
        authority.cert_pem.write_to_path(files.ca)
        leaf.cert_chain_pems[0].write_to_path(files.cert)
        leaf.private_key_pem.write_to_path(files.key)
        return files

    @property
    def flags(self):
        """For `guard(flags=certificates.flags)`."""
        return ["--tls-cert", self.cert, "--tls-key", self.key]
