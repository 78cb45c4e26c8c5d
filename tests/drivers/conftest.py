from contextlib import ExitStack
from urllib.parse import urlencode

import pytest
from drivers import python_clients
from drivers.bridged_clients import HERE, BridgedClient, installed, start_bridge

from support import program

PYTHON_DRIVERS = {
    "psycopg": python_clients.Psycopg,
    "psycopg2": python_clients.Psycopg2,
    "asyncpg": python_clients.Asyncpg,
    "pg8000": python_clients.Pg8000,
}


@pytest.fixture(scope="session")
def node_bridge():
    packages = installed("node/package.json")
    with start_bridge(program("node"), HERE / "bridge.mjs", packages) as bridge:
        yield bridge


@pytest.fixture(scope="session")
def java_bridge():
    java = [program("java"), "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]
    with start_bridge(*java, "-cp", installed("postgresql.jar"), HERE / "Bridge.java") as bridge:
        yield bridge


@pytest.fixture(params=[*PYTHON_DRIVERS, "node-pg", "postgres.js", "pgjdbc"])
def driver(request):
    """A module about one driver overrides this."""
    return request.param


@pytest.fixture
def connect(request, driver, guard):
    """Opens `driver` through a proxy: `connect(guard())`. Options are pgjdbc's URL parameters."""

    def open_client(proxy, **options):
        if driver in PYTHON_DRIVERS:
            client = PYTHON_DRIVERS[driver](proxy.dsn)
        elif driver == "pgjdbc":
            db = proxy.db
            url = f"jdbc:postgresql://{proxy.host}:{proxy.port}/{db.name}?{urlencode(options)}"
            bridge = request.getfixturevalue("java_bridge")
            client = BridgedClient(bridge, url, db.user, db.password)
        else:
            client = BridgedClient(request.getfixturevalue("node_bridge"), driver, proxy.dsn)
        clients.callback(client.close)
        return client

    with ExitStack() as clients:
        yield open_client
