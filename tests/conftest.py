"""Fixtures for tests against a real Postgres and a real proxy.

def test_a_lone_write_is_refused(db, guard):
    proxy = guard(autocommit_writes="refuse")
    with pytest.raises(psycopg.Error, match="write_outside_transaction"):
        proxy.connect().execute("INSERT INTO t VALUES (1)")
    assert db.ids() == []
"""

import os
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

import pgguard
from pgguard.demo.processes import forget_postgres_environment
from support.postgres import Certificates, Database, start_server
from support.proxy import Pool
from support.standby import Standby
from support.tokens import LocalIssuer, start_provider

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    print_blob=True,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.register_profile("random", settings.get_profile("seeded"), derandomize=False)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))

forget_postgres_environment()


def pytest_report_header():
    return f"pgguard under test: {pgguard.__path__[0]}"


@pytest.fixture(scope="session")
def postgres():
    """The server that tests share. To stop or reconfigure one, use `new_postgres`."""
    with start_server() as server:
        yield server


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    return Certificates.issue(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="session")
def tls_postgres(certificates):
    """A shared server that also speaks TLS: `guard(db=new_db(tls_postgres))`."""
    with start_server(tls=(certificates.cert, certificates.key)) as server:
        yield server


@pytest.fixture
def new_postgres():
    """Starts a server of the test's own, which costs a second or two.

    server = new_postgres(hba=["host all agent 127.0.0.1/32 password"], settings={...})
    proxy = guard(db=new_db(server))
    server.crash(); server.start()
    """
    with ExitStack() as servers:
        yield lambda **options: servers.enter_context(start_server(**options))


@pytest.fixture
def new_db(postgres, new_postgres):
    """Creates one more database: `new_db()`, or `new_db(server)`."""
    with ExitStack() as databases:

        def create(server=postgres):
            database = Database(server)
            databases.callback(database.drop)
            return database

        yield create


@pytest.fixture
def new_standby(new_db):
    """Starts a `support.standby.Standby`: `new_standby(new_postgres(), synchronous=True)`."""
    # It closes before `new_db` drops its databases, which would wait for a stopped standby.
    with ExitStack() as servers:
        yield lambda primary, **options: servers.enter_context(Standby(primary, **options))


@pytest.fixture
def db(new_db):
    """A fresh `support.postgres.Database`."""
    return new_db()


@pytest.fixture(scope="session")
def proxy_pool(postgres, tmp_path_factory):
    pool = Pool(postgres.url, lambda: tmp_path_factory.mktemp("proxy"))
    yield pool
    if trouble := pool.close():
        pytest.fail(trouble, pytrace=False)


@pytest.fixture
def guard(db, proxy_pool):
    """Puts a `support.proxy.Guard` in front of `db`. A crash in its log fails the test.

    These borrow a running process, which is quick:
        guard(), guard(the_text_of_a_shipped_policy)
        guard(autocommit_writes="single", check=[{"name": "n", "tables": [...], "after": "..."}])
    These start one:
        guard('version = 1 ...'), guard(flags=["--max-sessions", "2"]), guard(env={...}),
        guard(upstream=postgres.socket_url), guard(db=new_db(server)), guard(private=True)
    """
    lent = []

    def lend(toml=None, *, db=db, **options):
        lent.append(proxy_pool.lend(db, toml, **options))
        return lent[-1]

    yield lend
    for proxy in lent:
        proxy.db.cleanup.close()  # so that a crash on disconnect is more likely this test's
    if trouble := "".join([proxy_pool.take_back(proxy) for proxy in lent]):
        pytest.fail(trouble, pytrace=False)


@pytest.fixture(scope="session")
def issuer(tmp_path_factory):
    """Signs tokens: `guard(issuer.policy(), flags=passfile(...))`, then `issuer.token()`."""
    return LocalIssuer(tmp_path_factory.mktemp("issuer"))


@pytest.fixture(scope="session")
def provider():
    """Like `issuer`, but a real OpenID provider."""
    with start_provider() as running:
        yield running
