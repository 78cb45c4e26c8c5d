"""SIGTERM: every client is told the truth, and no transaction is cut in half."""

import signal
import socket
import time

import pytest
from proxy.common import fall_asleep, knock, last_words

from support import wait_until, wire
from support.wire import dial

NOTHING_KEPT = "Nothing in this transaction was kept"


def writing(proxy, number):
    client = dial(proxy)
    client.each("BEGIN", f"INSERT INTO t VALUES ({number})")
    return client


def is_listening(proxy):
    with socket.socket() as probe:
        return probe.connect_ex((proxy.host, proxy.port)) == 0


@pytest.fixture
def held_commits(db):
    """A commit that inserted n waits for the advisory lock n, which the test holds."""
    db.execute("""
        CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN PERFORM pg_advisory_xact_lock(NEW.id); RETURN NULL; END';
        CREATE CONSTRAINT TRIGGER hold AFTER INSERT ON t INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION hold();
        SELECT pg_advisory_lock(1), pg_advisory_lock(2)
    """)


def test_idle_sessions_close_and_open_transactions_finish(db, guard):
    proxy = guard(flags=["--drain-grace", "100"])
    idle, fenced, busy = dial(proxy), writing(proxy, 1), writing(proxy, 2)
    assert fenced.sql("SELECT 1/0").status == "E"
    proxy.signal(signal.SIGTERM)
    for client in idle, fenced:
        assert last_words(client.read_to_end()).sqlstate == "57P01"
    assert (proxy.get("/readyz")[0], proxy.get("/healthz")[0]) == (503, 200)
    assert not is_listening(proxy)

    assert busy.each("INSERT INTO t VALUES (3)", "COMMIT").tags == ["COMMIT"]
    assert last_words(busy.read_to_end()).sqlstate == "57P01"
    assert proxy.wait() == 0
    assert db.ids() == [2, 3]


def test_what_is_open_after_the_grace_is_rolled_back(db, guard):
    proxy = guard(flags=["--drain-grace", "0.3"])
    idle, running, copying = (writing(proxy, number) for number in range(3))
    fall_asleep(running, db)
    copying.send(wire.Q("COPY t FROM STDIN"), wire.CopyData("7\n"))
    copying.read_until("G")
    logging_in = knock(proxy)
    assert proxy.stop() == 0
    for client in idle, running, copying:
        error = last_words(client.read_to_end())
        assert (error.sqlstate, NOTHING_KEPT in error.message) == ("57P01", True)
    assert last_words(logging_in.read_to_end()).sqlstate == "57P01"
    wait_until(lambda: db.sessions() == [], "the server to let go")
    assert db.ids() == []


def test_a_commit_in_flight_is_reported_truly(db, guard, held_commits):
    proxy = guard(flags=["--drain-grace", "0"])
    answered, unanswered, witness = (writing(proxy, number) for number in (1, 2, 3))
    for client in answered, unanswered:
        client.send(wire.Q("COMMIT"))
    wait_until(lambda: db.blocked() == 2, "both commits to wait")
    proxy.signal(signal.SIGTERM)
    assert witness.read_to_end().sqlstate == "57P01"

    db.execute("SELECT pg_advisory_unlock(1)")
    reply = answered.read_to_end()
    assert (reply.tags, reply.status) == (["COMMIT"], "I")
    assert NOTHING_KEPT not in last_words(reply).message
    assert last_words(unanswered.read_to_end()).rule == "outcome_unknown"
    assert proxy.wait() == 0
    db.execute("SELECT pg_advisory_unlock(2)")
    wait_until(lambda: db.ids() == [1, 2], "the unknown commit to go through")


def test_clients_are_admitted_during_the_delay_and_a_second_signal_ends_it(db, guard):
    proxy = guard(flags=["--drain-delay", "100", "--drain-grace", "100"])
    proxy.signal(signal.SIGINT)
    wait_until(lambda: proxy.get("/readyz")[0] == 503, "the drain")
    client = writing(proxy, 1)
    assert proxy.stop() == 0
    assert last_words(client.read_to_end()).sqlstate == "57P01"
    assert db.ids() == []


def test_a_slow_reader_gets_all_its_result_and_a_silent_connection_delays_little(db, guard):
    proxy = guard(flags=["--drain-grace", "100", "--login-timeout", "100"])
    silent, client = knock(proxy), knock(proxy)
    # Small segments keep the kernel's buffers small, so that most of the result stays in pgguard.
    client.close()
    client.socket = socket.socket()
    client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
    client.socket.connect(client.address)
    client.login("agent", db.name, db.password)
    client.send(wire.Q("SELECT repeat('x', 250000)"))
    proxy.signal(signal.SIGTERM)
    assert last_words(silent.read_to_end()).sqlstate == "08P01"
    time.sleep(0.3)  # time enough to exit too soon
    reply = client.read_to_end()
    assert (reply.kinds, reply.rows) == ("TDCZE", [("x" * 250_000,)])
    assert proxy.wait() == 0
