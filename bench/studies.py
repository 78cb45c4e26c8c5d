"""How memory, cost and stalls grow with the load."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from statistics import median
from threading import Event
from urllib.request import ProxyHandler, build_opener

from bench.probe import probing
from bench.report import MB, Spread, duration, table
from bench.rig import SESSIONS, Rig, Target
from bench.usage import cpu_seconds, peak_resident_bytes, resident_bytes
from bench.workloads import BULK, PREPARED, once, pgbench, pipeline_script, rows_of

SCALING_ROUNDS = 3
STALL_SECONDS_FACTOR = 4


@contextmanager
def idle_sessions(target: Target, count: int) -> Iterator[None]:
    """Sessions that have each run one query."""
    with ExitStack() as sessions:
        for _ in range(count):
            sessions.enter_context(closing(target.connect())).execute("SELECT 1")
        yield


def long_statement(size: int) -> bytes:
    return b"SELECT count(*) FROM (VALUES " + rows_of(size) + b") v"


def scrape(target: Target) -> None:
    with build_opener(ProxyHandler({})).open(target.metrics_url) as response:
        response.read()


def memory(rig: Rig) -> str:
    rows = []
    for workload in BULK:
        peaks = []
        for start in (rig.pgbouncer, rig.pgguard):
            with start() as target, idle_sessions(target, 1):
                before = resident_bytes(target.pid)
                workload.run(rig, target)
                peak = peak_resident_bytes(target.pid)
                peaks.append(f"{peak / MB:.1f} MB ({(peak - before) / MB:+.1f})")
        rows.append([f"Peak (and growth) under {workload.title}", *peaks])
    count, costs = rig.sized(SESSIONS), []
    for start in (rig.pgbouncer, rig.pgguard):
        with start() as target, idle_sessions(target, 1):
            before = resident_bytes(target.pid)
            with idle_sessions(target, count):
                costs.append(f"{(resident_bytes(target.pid) - before) / count / 1000:.1f} KB")
    rows.append([f"For each of {count:,} idle sessions, without TLS", *costs])
    return table("Resident memory", ["", "PgBouncer", "pgguard"], rows)


def _cost_of_sessions(rig: Rig, target: Target, count: int) -> float:
    before = cpu_seconds(target.pid)
    with idle_sessions(target, count):
        scrape(target)
        return cpu_seconds(target.pid) - before


def _cost_of_statement(rig: Rig, target: Target, size: int) -> float:
    text, repeats = long_statement(size), max(1, min(500, 2 * MB // size))
    sample = once(target, lambda connection: [connection.execute(text) for _ in range(repeats)])
    return sample.cpu / repeats


def _cost_of_pipeline(rig: Rig, target: Target, depth: int) -> float:
    run = pgbench(PREPARED, script=pipeline_script(depth), clients=1)
    return run(replace(rig, seconds=1), target).cpu


def scaling(rig: Rig) -> str:
    cases: list[tuple[str, int, Callable[[Rig, Target, int], float]]] = [
        ("sessions logged in, queried and scraped", rig.sized(SESSIONS // 10), _cost_of_sessions),
        ("bytes in a statement", 1_000, _cost_of_statement),
        ("bytes in a statement", rig.sized(MB), _cost_of_statement),
        ("reads in a pipeline", rig.sized(100), _cost_of_pipeline),
    ]
    rows = []
    for title, base, cost in cases:
        small, large = [], []
        # Logins leave closed sessions in the metrics, so that each round needs a new process.
        for _ in range(min(rig.rounds, SCALING_ROUNDS)):
            with rig.pgguard() as target:
                cost(rig, target, base)  # starts the worker process, if it needs one
                small.append(cost(rig, target, base))
                large.append(cost(rig, target, 10 * base))
        ratio = Spread.of([more / less for more, less in zip(large, small, strict=True)])
        costs = [duration(median(each)) for each in (small, large)]
        rows.append([f"{base:,} to {10 * base:,} {title}", *costs, str(ratio)])
    return table("pgguard's CPU at ten times the load", ["", "Before", "After", "Ratio"], rows)


def _probe(rig: Rig, target: Target) -> list[str]:
    with probing(rig, target.dsn) as latencies:
        time.sleep(STALL_SECONDS_FACTOR * rig.seconds)
    return latencies


def _repeat(action: Callable[[], object], pause: float, stop: Event) -> int:
    count = 0
    while not stop.is_set():
        action()
        count += 1
        time.sleep(pause)
    return count


def _probe_under_load(rig: Rig, target: Target, text: bytes) -> list[str]:
    stop = Event()
    with target.connect() as sender, ThreadPoolExecutor() as threads:
        loads = [threads.submit(_repeat, lambda: sender.execute(text), 0, stop)]
        if target.metrics_url:
            loads.append(threads.submit(_repeat, lambda: scrape(target), 1, stop))
        try:
            latencies = _probe(rig, target)
        finally:
            stop.set()
        counts = zip(loads, ("statements", "scrapes"), strict=False)
        return [", ".join(f"{load.result()} {what}" for load, what in counts), *latencies]


def stalls(rig: Rig) -> str:
    count, text = rig.sized(SESSIONS), long_statement(rig.sized(10 * MB))
    rows = []
    for start in (rig.pgbouncer, rig.pgguard):
        with start() as target, idle_sessions(target, count):
            rows.append([target.name, "none", *_probe(rig, target)])
            rows.append([target.name, *_probe_under_load(rig, target, text)])
    return table(
        f"One client's latency beside {count:,} idle sessions, {len(text) / MB:.1f} MB statements"
        " and scrapes of /metrics",
        ["Proxy", "Other load", "Median", "99th percentile", "Worst"],
        rows,
    )
