"""A commit's wait for a standby is the client's durability, so pgguard never cancels it."""

import signal

import pytest
from session.common import CONSERVED, insert, keyed, refused

from support import wait_until
from support.wire import dial

LIMIT = "700ms"
WAITING = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep'"


@pytest.fixture
def standby(new_postgres, new_standby):
    return new_standby(new_postgres(), synchronous=True)


@pytest.fixture
def primary(new_db, standby):
    db = new_db(standby.primary)
    db.install_ledger()
    return db


def start_commit(db, client, *requests):
    """Send the requests, the last of which is left waiting for the standby."""
    for request in requests[:-1]:
        client.sql(*request).ok()
    client.send(client.request(*requests[-1]))
    wait_until(lambda: client.pid in db.column(WAITING), "the commit to wait")
    return client


def start_every_kind_of_commit(db, proxy, first_id):
    clients = []
    for extended in False, True:
        for shape in (
            "BEGIN | {} | COMMIT",
            "BEGIN; {}; END",
            "BEGIN | {} | COMMIT AND CHAIN",
            "{}",
            "{}; COMMIT; SELECT 1",
            keyed("{}", f"k{first_id}{extended}"),
        ):
            text = shape.format(insert(first_id + len(clients)))
            requests = [request.split(";") for request in text.split("|")]
            clients.append(start_commit(db, dial(proxy, extended=extended), *requests))
    return clients


def test_a_commit_that_outlasts_a_timeout_is_unknown_and_still_waits(primary, guard, standby):
    checked = {**CONSERVED, "tables": ["public.t"]}
    proxies = [
        guard(db=primary, autocommit_writes="single", statement_timeout=LIMIT),
        guard(db=primary, autocommit_writes="allow", transaction_timeout=LIMIT, check=[checked]),
    ]
    draining = guard(db=primary, flags=["--drain-grace", "1"])
    standby.stop()
    vanishing = start_commit(primary, dial(proxies[0]), ["BEGIN", insert(-1), "COMMIT"])
    vanishing.close()
    clients = [start_commit(primary, dial(draining), ["BEGIN", insert(-2), "COMMIT"])]
    draining.signal(signal.SIGTERM)
    for number, proxy in enumerate(proxies):
        clients += start_every_kind_of_commit(primary, proxy, 100 * number)

    for client in clients:
        reply = client.read()
        refused(reply, "outcome_unknown")
        assert "COMMIT" not in reply.tags
    assert set(primary.column(WAITING)) == {client.pid for client in [vanishing, *clients]}
    assert primary.ids() == []


def test_a_standby_that_returns_after_the_timeout_has_the_commit(primary, guard, standby):
    proxy = guard(db=primary, autocommit_writes="single", statement_timeout=LIMIT)
    replica = standby.copy_of(primary)
    standby.stop()
    clients = [
        start_commit(primary, dial(proxy), ["BEGIN"], [insert(1)], ["COMMIT"]),
        start_commit(primary, dial(proxy, extended=True), [insert(2)]),
    ]
    in_time = f"{WAITING} AND now() - query_start < interval '{LIMIT}' * 1.5"
    wait_until(lambda: not primary.rows(in_time), "the limit to pass")
    assert len(primary.rows(WAITING)) == len(clients)
    standby.start()
    for client in clients:
        assert client.read().ok().notices == []
        assert client.show("receipt")["outcome"] == "committed"
    primary.server.crash()
    standby.promote()
    assert replica.ids() == [1, 2]


def test_a_clients_own_cancel_ends_the_wait_as_it_does_directly(primary, guard, standby):
    proxy = guard(db=primary, statement_timeout="1m")
    standby.stop()
    replies = []
    for number, endpoint in enumerate([primary, proxy]):
        client = start_commit(primary, dial(endpoint), ["BEGIN", insert(number)], ["COMMIT"])
        client.cancel()
        replies.append(client.read().ok())
    assert replies[0] == replies[1]
    assert "synchronous replication" in replies[1].notices[0].message
    assert primary.ids() == [0, 1]


@pytest.mark.parametrize("limit", ["statement_timeout", "transaction_timeout"])
def test_a_slow_deferred_trigger_is_still_stopped(db, guard, limit):
    db.execute("""
        CREATE FUNCTION linger() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_sleep(100); RETURN NULL; END';
        CREATE CONSTRAINT TRIGGER linger AFTER INSERT ON t INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION linger()
    """)
    proxy = guard(autocommit_writes="single", **{limit: LIMIT})
    clients = []
    for extended in False, True:
        for shape in "{}", "BEGIN; {}; COMMIT":
            clients.append(client := dial(proxy, extended=extended))
            client.send(client.request(*shape.format(insert(len(clients))).split(";")))
    for client in clients:
        refused(client.read(), "timeout", "I")
    assert (db.ids(), set(db.sessions())) == ([], {"idle"})
