"""What the proxy holds, and how long others wait, when every session sends a huge statement."""

import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from threading import Barrier
from typing import Any

import psycopg

from bench.probe import probing
from bench.report import MB, table
from bench.rig import NAME, Rig
from bench.usage import Family
from bench.workloads import rows_of

SENDERS = 100
STATEMENT_BYTES = 15 * MB
SAMPLE_SECONDS = 0.02
READS_A_SECOND = 100  # few enough for one client on a machine that the senders saturate


def crowd(rig: Rig) -> str:
    senders = rig.sized(SENDERS)
    text = b"INSERT INTO copied VALUES " + rows_of(rig.sized(STATEMENT_BYTES))
    together = Barrier(senders)

    def send(connection: psycopg.Connection[Any]) -> None:
        together.wait()
        with connection.transaction():
            connection.execute(text)

    rig.server.execute("TRUNCATE copied", NAME)
    with rig.pgguard() as target, ExitStack() as stack:
        connections = [stack.enter_context(target.connect()) for _ in range(senders)]
        family = Family(target.pid)
        before = peak = family.resident_bytes()
        with (
            probing(rig, rig.server.dsn(NAME, NAME), READS_A_SECOND) as direct,
            probing(rig, target.dsn, READS_A_SECOND) as latencies,
            ThreadPoolExecutor(senders) as threads,
        ):
            started = time.perf_counter()
            sent = [threads.submit(send, connection) for connection in connections]
            while wait(sent, SAMPLE_SECONDS).not_done:
                peak = max(peak, family.resident_bytes())
            elapsed = time.perf_counter() - started
        after = family.resident_bytes()
    with rig.server.connect(NAME) as connection:
        (stored,) = connection.execute("SELECT count(*) FROM copied").fetchall()[0]
        connection.execute("TRUNCATE copied")
    rows = [
        ["Inserts committed", f"{stored // text.count(b'(')} of {senders}, in {elapsed:.1f} s"],
        [
            "Resident memory of the proxy and its workers: before, peak and after",
            ", ".join(f"{each / MB:,.0f} MB" for each in (before, peak, after)),
        ],
        ["Small reads meanwhile: median, 99th percentile and worst", ", ".join(latencies)],
        ["The same, straight to the server", ", ".join(direct)],
    ]
    errors = {str(each.exception()).splitlines()[0] for each in sent if each.exception()}
    rows += [["Error", error] for error in sorted(errors)]
    title = f"{senders} sessions that each send {len(text) / MB:.1f} MB at once"
    return table(title, ["", "pgguard"], rows)
