"""Replacing a process, and running two, while clients go on working."""

import itertools
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from proxy.common import fall_asleep, knock

from support import wait_until, wire
from support.wire import dial

WRITERS = 3


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux spreads clients over a shared port")
def test_a_restart_on_the_same_port_refuses_no_client(tls_db, guard):
    db = tls_db
    db.execute("GRANT INSERT ON t TO trusted")
    old = guard(db=db, flags=["--reuse-port"])
    ports = ["--listen", f"127.0.0.1:{old.port}", "--metrics", f"127.0.0.1:{old.metrics_port}"]
    numbers = itertools.count()

    def ask():
        client = knock(old)
        work = wire.Q(f"BEGIN; INSERT INTO t VALUES ({next(numbers)}); COMMIT")
        client.send(wire.Startup(user="trusted", database=db.name), work, wire.Terminate)
        return client

    def hear(client):
        assert client.read(2).ok().tags[-1] == "COMMIT"

    # Stopped, it leaves its share of the connections queued, as a busy process would.
    old.signal(signal.SIGSTOP)
    queued = [ask() for _ in range(4)]
    guard(db=db, flags=["--reuse-port", *ports])
    queued += [ask() for _ in range(8)]
    old.signal(signal.SIGTERM)
    old.signal(signal.SIGCONT)
    for client in queued:
        hear(client)
    assert old.wait() == 0
    assert len(old.events("session_opened")) >= 4
    hear(ask())
    assert db.ids() == list(range(13))


def test_a_rolling_restart_under_keyed_writes_loses_and_doubles_nothing(db, guard):
    db.install_ledger()
    db.execute("CREATE TABLE entries (key text, side int)")
    replicas = [guard(flags=["--drain-grace", grace]) for grace in ("0", "10")]
    done, interruptions = [], []
    stop = threading.Event()

    def apply(connection, key):
        try:
            connection.execute(f"BEGIN /* pgguard key='{key}' */")
            for side in 1, 2:
                connection.execute("INSERT INTO entries VALUES (%s, %s)", [key, side])
            connection.execute("COMMIT")
        except psycopg.Error as error:
            if error.diag.constraint_name != "already_applied":
                raise
            connection.execute("ROLLBACK")

    def write(writer):
        """Each key is sent twice, as by an agent that missed the first answer."""
        keys = (f"{writer}-{number // 2}" for number in itertools.count())
        key = next(keys)
        for replica in itertools.islice(itertools.cycle(replicas), writer, None):
            try:
                with psycopg.connect(replica.dsn, autocommit=True) as connection:
                    while True:
                        apply(connection, key)
                        done.append(key)
                        if stop.wait(0.01):
                            return
                        key = next(keys)
            except psycopg.OperationalError as error:
                interruptions.append(error)
                if stop.is_set():
                    raise

    def await_progress():
        target = len(done) + 10 * WRITERS
        wait_until(lambda: len(done) >= target or any(each.done() for each in writers), "writes")

    with ThreadPoolExecutor(WRITERS) as threads:
        writers = [threads.submit(write, number) for number in range(WRITERS)]
        try:
            for replica in replicas:
                await_progress()
                assert replica.stop() == 0
                replica.process.start()
            await_progress()
        finally:
            stop.set()
        for writer in writers:
            writer.result()
    assert len(interruptions) >= WRITERS
    expected = sorted((key, side) for key in set(done) for side in (1, 2))
    assert sorted(db.rows("SELECT key, side FROM entries")) == expected


def test_a_cancel_sent_to_the_other_replica_works(db, guard, serve):
    client, other = dial(guard()), serve(db)
    fall_asleep(client, db)
    client.cancel(other.port)
    assert client.read().sqlstate == "57014"
