"""Each driver logs in with a real provider's token."""

import psycopg
import pytest
from drivers import python_clients
from drivers.bridged_clients import BridgedClient

from support import psql
from support.tokens import passfile

TENANT = "SELECT current_setting('app.tenant')"


def test_drivers_log_in_across_a_rotation_of_keys(
    db, guard, provider, tmp_path, node_bridge, java_bridge
):
    policy = provider.policy(settings={"app.tenant": "{tenant}"})
    proxy = guard(policy, flags=passfile(tmp_path, db.server))
    earlier_token = provider.token("globex")
    earlier = proxy.connect(password=earlier_token)
    provider.rotate()

    token = provider.token("acme")
    dsn = proxy.dsn_for(password=token)
    assert psql(dsn, "-c", TENANT).stdout == "acme\n"
    jdbc = f"jdbc:postgresql://{proxy.host}:{proxy.port}/{db.name}"
    clients = [
        python_clients.Psycopg(dsn),
        python_clients.Asyncpg(dsn),
        BridgedClient(node_bridge, "node-pg", dsn),
        BridgedClient(java_bridge, jdbc, db.user, token),
    ]
    for number, client in enumerate(clients):
        db.cleanup.callback(client.close)
        assert client.execute(TENANT) == ["acme"]
        client.begin()
        client.execute("INSERT INTO t VALUES ($1)", number)
        client.commit()
    assert db.ids() == [0, 1, 2, 3]

    assert earlier.execute(TENANT).fetchone() == ("globex",)
    with pytest.raises(psycopg.OperationalError, match="could not be verified"):
        proxy.connect(password=earlier_token)
