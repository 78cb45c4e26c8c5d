"""A cancel stops a request wherever it is: on the server, or held by pgguard."""

import pytest
from session.common import CONSERVED, READ, attempt, failed, insert, keyed, transact

from support import wait_until
from support.link import TO_CLIENT, TO_SERVER, Link
from support.sockets import wait_until_read
from support.wire import dial

# A request that waits here can end only by a cancel.
GATE = "SELECT pg_advisory_xact_lock(1)"
PATIENCE = 10
CANCELLED = "57014"


@pytest.fixture(autouse=True)
def _closed_gate(db):
    db.execute("SELECT pg_advisory_lock(1)")


def assert_cancelled(db, client):
    __tracebackhide__ = True
    assert "user request" in failed(client.read(), CANCELLED).message
    client.each("ROLLBACK")
    assert db.ids() == []
    transact(client, insert(1)).ok()
    assert db.ids() == [1]


def test_a_cancel_stops_a_long_text_that_is_still_being_read(db, guard, connect):
    client = connect(guard(), timeout=PATIENCE)
    rows = ", ".join(f"({number} + 0)" for number in range(15_000))
    client.send(client.request("BEGIN", f"INSERT INTO t VALUES {rows}", GATE, "COMMIT"))
    wait_until_read(client)
    client.cancel()
    assert_cancelled(db, client)


def test_in_observe_mode_a_cancel_leaves_the_status_that_the_server_has(db, guard, connect):
    client = connect(guard(mode="observe"), timeout=PATIENCE)
    rows = ", ".join(f"({number} + 0)" for number in range(15_000))
    client.send(client.request(f"INSERT INTO t VALUES {rows}", GATE, "BEGIN"))
    wait_until_read(client)
    client.cancel()
    failed(client.read(), CANCELLED, "I")
    assert (client.sql(insert(1)).ok().status, db.ids()) == ("I", [1])


@pytest.mark.parametrize("opening", [["BEGIN"], []], ids=["explicit", "implicit"])
def test_a_cancel_between_two_statements_of_a_script_stops_it(db, guard, connect, opening):
    midway = "DO $$ BEGIN RAISE NOTICE 'midway'; END $$"
    script = [*map(insert, range(60)), midway, *map(insert, range(60, 120)), GATE]
    with Link(db.port) as link:
        upstream = f"postgresql://127.0.0.1:{link.port}"
        proxy = guard(upstream=upstream, statement_timeout="1m", autocommit_writes="allow")
        client = connect(proxy, timeout=PATIENCE)
        stalled = "SELECT FROM pg_stat_get_activity(%s) WHERE wait_event IN ('ClientRead', %s)"
        for marker, direction in (b"midway", TO_CLIENT), (b"VALUES (100)", TO_SERVER):
            db.execute("DELETE FROM t")
            trap = link.silence_at(marker, direction)
            client.send(client.request(*opening, *script, *["COMMIT"] * len(opening)))
            trap.wait()
            wait_until(lambda: db.rows(stalled, [client.pid, "advisory"]), "the server to wait")
            client.cancel()
            link.resume()
            assert_cancelled(db, client)


def test_a_cancel_stops_a_commit_that_waits_for_its_check(db, guard, connect):
    slow = {"name": "slow", "tables": ["public.t"], "after": f"SELECT count(*) = 1 FROM ({GATE}) g"}
    client = connect(guard(check=[slow]), timeout=PATIENCE)
    client.each("BEGIN", insert(1))
    client.send(client.request("COMMIT"))
    wait_until(db.blocked, "the check to start")
    client.cancel()
    failed(client.read(), CANCELLED, "I")
    assert db.ids() == []


def test_a_cancel_stops_the_wait_for_a_key(db, guard, connect, ledger):
    proxy = guard()
    holder, client = connect(proxy), connect(proxy, timeout=PATIENCE)
    holder.each("BEGIN", keyed(insert(9)))
    client.send(client.request("BEGIN", keyed(insert(9)), "COMMIT"))
    wait_until(db.blocked, "the wait for the key")
    client.cancel()
    assert_cancelled(db, client)


@pytest.mark.parametrize("policy", [{}, {"statement_timeout": "1m", "check": [CONSERVED]}])
def test_a_cancel_reaches_no_further_than_it_does_directly(db, guard, connect, policy):
    """Not an idle session, not the work before a savepoint, and not the next request."""
    proxy = guard(**policy)
    seen = []
    for endpoint in db, proxy:
        client = connect(endpoint, timeout=PATIENCE)
        client.each("BEGIN", insert(1), "SAVEPOINT s")
        client.cancel()
        client.each(insert(2))
        client.send(client.request(GATE))
        wait_until(db.blocked, "the statement to wait")
        client.cancel()
        replies = [client.read()]
        replies += attempt(client, "ROLLBACK TO s", "SELECT pg_sleep(0.05)", insert(3), "COMMIT")
        seen.append(([(each.sqlstate, each.tags, each.status) for each in replies], db.ids()))
        db.execute("DELETE FROM t")
    assert seen[1] == seen[0]
    assert seen[1][1] == [1, 3]


def test_a_cancel_with_the_wrong_secret_does_nothing(db, guard):
    client = dial(guard(statement_timeout="1m"))
    client.send(client.request("BEGIN", insert(1), GATE, READ, "COMMIT"))
    wait_until(db.blocked, "the statement to wait")
    client.cancel_key = client.cancel_key[:-1] + bytes([client.cancel_key[-1] ^ 1])
    client.cancel()
    db.execute("SELECT pg_advisory_unlock(1)")
    client.read().ok()
    assert db.ids() == [1]
