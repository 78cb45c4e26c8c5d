"""What the tests of the proxy's shell share."""

import pytest

from support import wait_until, wire

SERVER_TLS = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"
SLEEP = "SELECT pg_sleep(100)"


def knock(endpoint):
    """A connection on which nothing has been sent, closed after the test."""
    return endpoint.db.cleanup.enter_context(wire.Client(endpoint.host, endpoint.port))


def turned_away(dsn, **options):
    """The error that ends a login which must fail."""
    with pytest.raises(wire.LoginError) as raised:
        wire.connect(dsn, **options).close()
    return last_words(raised.value.reply)


def last_words(reply):
    assert reply.closed, reply
    assert reply.kinds.endswith("E"), reply
    assert reply.error.severity == "FATAL"
    return reply.error


def rejections(proxy, reason):
    return proxy.metric("pgguard_connections_rejected_total", reason=reason)


def await_wait_event(client, db, event):
    query = "SELECT wait_event FROM pg_stat_activity WHERE pid = %s"
    wait_until(lambda: db.column(query, [client.pid]) == [event], f"the server's {event}")


def fall_asleep(client, db):
    client.send(wire.Q(SLEEP))
    await_wait_event(client, db, "PgSleep")
