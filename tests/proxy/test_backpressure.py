"""A side that stops reading stops the other, and pgguard holds little of what is between them."""

import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from proxy.common import await_wait_event

from support import wait_until, wire
from support.wire import dial

MEGABYTE = 1 << 20
MEGABYTES = 1024
# The kernel's four socket buffers hold a few dozen megabytes at most.
MOST_IN_FLIGHT = 128
MOST_GROWTH = 32 * MEGABYTE

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")


@pytest.fixture(params=["plain", "tls"])
def client_and_proxy(request, serve, certificates):
    tls = request.param == "tls"
    db = request.getfixturevalue("tls_db" if tls else "db")
    proxy = serve(db, *(certificates.flags if tls else ()))
    client = dial(proxy, tls=tls)
    before = peak_memory(proxy)
    yield client, proxy
    assert peak_memory(proxy) - before < MOST_GROWTH


def peak_memory(proxy):
    status = Path(f"/proc/{proxy.pid}/status").read_text()
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])


def standstill(progress):
    """The value at which a count stops rising."""

    def unchanged():
        before = progress()
        time.sleep(0.2)
        return progress() == before and before

    return wait_until(unchanged, "the flow to stop")


def others_are_served(proxy):
    return proxy.connect().execute("SELECT 1").fetchone() == (1,)


def start_a_gigabyte_result(client, db):
    db.execute("CREATE SEQUENCE sent")
    client.each("BEGIN")
    rows = f"SELECT nextval('sent'), repeat('x', {MEGABYTE}) FROM generate_series(1, {MEGABYTES})"
    client.send(wire.Q(rows))
    await_wait_event(client, db, "ClientWrite")
    return standstill(lambda: db.value("SELECT last_value FROM sent"))


def read_rows(client, count):
    assert client.receive().kind == "T"
    for number in range(1, count + 1):
        row = client.receive().body
        assert row.startswith(b"%d\0" % number, 6)
        assert len(row) == 10 + len(str(number)) + MEGABYTE


def test_a_gigabyte_result_waits_for_its_client_to_read_or_vanish(client_and_proxy):
    client, proxy = client_and_proxy
    produced = start_a_gigabyte_result(client, proxy.db)
    assert produced < MOST_IN_FLIGHT
    assert others_are_served(proxy)
    read_rows(client, produced + 10)
    await_wait_event(client, proxy.db, "ClientWrite")
    client.close()
    wait_until(lambda: "active" not in proxy.db.sessions(), "the server to give up")


@pytest.mark.parametrize("client_and_proxy", ["plain"], indirect=True)
def test_a_gigabyte_result_arrives_whole(client_and_proxy):
    client, proxy = client_and_proxy
    start_a_gigabyte_result(client, proxy.db)
    read_rows(client, MEGABYTES)
    assert client.read().tags == [f"SELECT {MEGABYTES}"]


def test_a_large_copy_waits_for_the_server(client_and_proxy):
    client, proxy = client_and_proxy
    db = proxy.db
    megabytes = MOST_IN_FLIGHT
    db.execute("""
        CREATE TABLE sink (line text);
        CREATE FUNCTION measure() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            PERFORM pg_advisory_xact_lock(1);
            NEW.line = octet_length(NEW.line) + 1;
            RETURN NEW;
        END $$;
        CREATE TRIGGER measure BEFORE INSERT ON sink FOR EACH ROW EXECUTE FUNCTION measure();
        SELECT pg_advisory_lock(1)
    """)
    client.each("BEGIN")
    client.send(wire.Q("COPY sink FROM STDIN"))
    client.read_until("G")
    line = wire.CopyData(b"x" * (MEGABYTE - 1) + b"\n")
    sent = []
    with ThreadPoolExecutor() as threads:
        sending = threads.submit(lambda: sent.extend(client.send(line) for _ in range(megabytes)))
        try:
            wait_until(db.blocked, "the server to stop reading")
            assert standstill(lambda: len(sent)) < MOST_IN_FLIGHT
            assert others_are_served(proxy)
        finally:
            db.execute("SELECT pg_advisory_unlock(1)")
        sending.result()
    client.run(wire.CopyDone, wire.Q("COMMIT"), ready=2).ok()
    assert db.value("SELECT sum(line::int) FROM sink") == megabytes * MEGABYTE


def test_requests_behind_a_blocked_one_are_not_read_without_limit(client_and_proxy):
    client, proxy = client_and_proxy
    db = proxy.db
    db.execute("SELECT pg_advisory_lock(1)")
    client.send(wire.Q("SELECT pg_advisory_lock(1)"))
    requests = wire.Q("SELECT 1".ljust(8186)) * 128
    sent = []
    stop = threading.Event()

    def flood():
        while len(sent) < MEGABYTES and not stop.is_set():
            sent.append(client.send(requests))

    with ThreadPoolExecutor() as threads:
        sending = threads.submit(flood)
        try:
            assert standstill(lambda: len(sent)) < MOST_IN_FLIGHT
            assert others_are_served(proxy)
        finally:
            stop.set()
            db.execute("SELECT pg_advisory_unlock(1)")
        sending.result()
    assert client.read(1 + 128 * len(sent)).ok().tags == ["SELECT 1"] * (1 + 128 * len(sent))
