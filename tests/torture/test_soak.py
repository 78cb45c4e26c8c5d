"""Connections come and go, each with a name and statements that the proxy has never seen."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest
from torture import scale

from support import missing, wait_until
from support.wire import Client, Parse, Startup, Sync, Terminate, connect

SAMPLES = 20
CLIENTS = 4
EXPORTED_SESSIONS = 1000
# Enough for every bounded store to have filled by half-way.
LEVELLING_CONNECTIONS = 50_000


class Sample(NamedTuple):
    connections: int
    seconds: int
    memory_kb: int
    descriptors: int
    series: int


def visit(proxy, number):
    if number % 50 == 0:
        with Client(proxy.host, proxy.port) as stranger:
            stranger.send(Startup(user=f"stranger{number}", database=f"nowhere{number}"))
            assert stranger.read_to_end().errors
        return
    with connect(proxy.dsn, application_name=f"agent {number}") as client:
        assert client.sql(f"SELECT {number} AS column{number}").value == str(number)
        client.run(Parse(f"SELECT id AS id{number} FROM t", f"statement{number}"), Sync).ok()
        write = f"UPDATE t AS t{number} SET id = 0 WHERE id = {number}"
        match number % 5:
            case 0:
                assert client.sql(write).rule == "write_outside_transaction"
            case 1:
                client.sql(f"/* pgguard key='key{number}' */ BEGIN", write, "COMMIT").ok()
            case 2:
                assert client.sql("BEGIN", write, f"SELECT missing{number}").status == "E"
            case 3:
                client.sql("BEGIN", write).ok()
        if number % 2:
            client.send(Terminate)


def descriptors(proxy):
    return len(list(Path(f"/proc/{proxy.pid}/fd").iterdir()))


def memory_kb(proxy):
    pages = int(Path(f"/proc/{proxy.pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") // 1024


@pytest.mark.timeout(300 + 3 * scale.SOAK_SECONDS + scale.SOAK_CONNECTIONS // 20)
def test_memory_descriptors_and_series_level_off(new_postgres, new_db, guard, capsys):
    if not Path("/proc/self/statm").exists():
        missing("the /proc file system")
    db = new_db(new_postgres(hba=["host all all 127.0.0.1/32 trust"]))
    db.install_ledger()
    proxy = guard(db=db, retry_attempts=1000, statement_timeout="1m", transaction_timeout="1h")
    visit(proxy, 1)
    wait_until(lambda: proxy.metric("pgguard_sessions_active") == 0, "the first session to end")
    at_rest = descriptors(proxy)
    started = time.monotonic()
    batch = scale.SOAK_CONNECTIONS // SAMPLES

    def paced_visit(number):
        due = started + scale.SOAK_SECONDS * number / scale.SOAK_CONNECTIONS
        time.sleep(max(0, due - time.monotonic()))
        visit(proxy, number)

    samples = []
    with ThreadPoolExecutor(CLIENTS) as pool:
        for done in range(batch, batch * SAMPLES + 1, batch):
            list(pool.map(paced_visit, range(done - batch + 2, done + 2)))
            wait_until(lambda: descriptors(proxy) <= at_rest, "the proxy to close its sockets")
            series = len(proxy.metrics())
            seconds = round(time.monotonic() - started)
            samples.append(Sample(done, seconds, memory_kb(proxy), descriptors(proxy), series))
    if scale.IS_LONG:
        with capsys.disabled():
            print("", *samples, sep="\n")

    assert proxy.metric("pgguard_sessions_active") == 0
    metrics = proxy.metrics()
    sessions = {sample.labels.get("session") for sample in metrics} - {None}
    assert 0 < len(sessions) <= EXPORTED_SESSIONS
    assert {sample.labels.get("user", db.user) for sample in metrics} == {db.user}
    if scale.SOAK_CONNECTIONS >= 4 * EXPORTED_SESSIONS:
        earlier, later = samples[: SAMPLES // 2], samples[SAMPLES // 2 :]
        assert max(each.series for each in later) <= 1.01 * max(each.series for each in earlier)
    if scale.SOAK_CONNECTIONS >= LEVELLING_CONNECTIONS:
        assert samples[-1].memory_kb <= 1.03 * max(each.memory_kb for each in earlier)
