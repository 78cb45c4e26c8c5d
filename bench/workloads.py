"""The traffic that both proxies carry."""

import re
import signal
import subprocess
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from statistics import mean
from typing import Any, NamedTuple

import psutil
import psycopg

from bench.policies import CHECKS, EVERY_GUARD
from bench.rig import NAME, SCALE, Rig, Target
from bench.usage import cpu_seconds, stolen_since
from pgguard.demo.processes import LaunchError

ACCOUNT = "\\set aid random(1, 100000 * :scale)\n"
SELECT = "SELECT abalance FROM pgbench_accounts WHERE aid = :aid;\n"
# A new alias is a new statement, to any cache.
NEVER_REPEATS = (
    f"{ACCOUNT}\\set alias random(1, 1000000000000)\n"
    "SELECT abalance AS a:alias FROM pgbench_accounts WHERE aid = :aid;\n"
)
KEYED_BEGIN = "\\set key random(1, 1000000000000000000)\nBEGIN /* pgguard key='bench-:key' */;\n"
KEYED_TPCB = f"""{ACCOUNT}\
\\set bid random(1, :scale)
\\set tid random(1, 10 * :scale)
\\set delta random(-5000, 5000)
{KEYED_BEGIN}\
UPDATE pgbench_accounts SET abalance = abalance + :delta WHERE aid = :aid;
{SELECT}\
UPDATE pgbench_tellers SET tbalance = tbalance + :delta WHERE tid = :tid;
UPDATE pgbench_branches SET bbalance = bbalance + :delta WHERE bid = :bid;
INSERT INTO pgbench_history (tid, bid, aid, delta, mtime) VALUES (:tid, :bid, :aid, :delta, now());
END;
"""
# Look, change, and look again, in statements that no cache has seen.
AGENT_STEP = f"""{ACCOUNT}\
\\set n random(1, 1000000000000)
\\set delta random(-5000, 5000)
SELECT a.aid, a.abalance AS balance_:n, b.bbalance FROM public.pgbench_accounts a
  JOIN public.pgbench_branches b ON b.bid = a.bid WHERE a.aid = :aid ORDER BY a.aid LIMIT 10;
{KEYED_BEGIN}\
UPDATE public.pgbench_accounts a:n SET abalance = abalance + :delta WHERE aid = :aid;
INSERT INTO public.pgbench_history AS h:n (aid, delta, mtime) VALUES (:aid, :delta, now());
END;
SELECT count(*), sum(abalance) AS total_:n FROM public.pgbench_accounts WHERE aid = :aid;
"""
AGENT_STEPS = 3
LONGEST_SECONDS = 3_600
MOST_STOLEN = 0.05
SPARE_SECONDS = 3
DELAY = 0.001
COPY_ROW = b"1234567\t" + b"x" * 55 + b"\n"
COPY_ROWS_PER_MESSAGE = 128  # 8 KB, as psql sends


@dataclass(frozen=True)
class Sample:
    """One run through one proxy."""

    throughput: float  # transactions a second
    latency: float  # mean seconds a transaction
    cpu: float  # the proxy's seconds a transaction


Run = Callable[[Rig, Target], Sample]


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    run: Run
    tls: bool = False
    policy: str = ""
    delay: float = 0  # seconds added to each round trip between proxy and server
    uses_ledger: bool = False  # whose format the last release does not know


def rows_of(size: int) -> bytes:
    """A list for VALUES of about this many bytes."""
    row = b"(1234567, '" + b"x" * 86 + b"')"
    return b",".join([row] * max(1, size // 100))


def pipeline_script(depth: int) -> str:
    return f"\\startpipeline\n{(ACCOUNT + SELECT) * depth}\\endpipeline\n"


def pgbench(*flags: str, script: str = "", clients: int = 16) -> Run:
    def run(rig: Rig, target: Target) -> Sample:
        arguments = [*flags, "--no-vacuum", f"--client={clients}"]
        if script:
            (rig.folder / "script.sql").write_text(script)
            arguments += [f"--file={rig.folder / 'script.sql'}", f"--scale={rig.sized(SCALE)}"]

        with closing(_rates(rig, target.dsn, arguments)) as rates:
            next(rates)  # the logins, and the server's cold caches
            seconds = _least_stolen(rates, target.pid, rig.seconds)
        throughput = mean(second.throughput for second in seconds)
        if not throughput:
            raise LaunchError("pgbench measured nothing, so raise --seconds")
        busy = mean(second.busy for second in seconds)
        return Sample(throughput, clients / throughput, busy / throughput)

    return run


class Second(NamedTuple):
    stolen: float  # the share of the machine's CPU time that the hypervisor withheld
    throughput: float
    busy: float  # the share of a core that the proxy used


def _least_stolen(rates: Iterator[float], pid: int, wanted: int) -> list[Second]:
    """A second in which other machines had the CPU says little, so a few more are tried."""
    seconds: list[Second] = []
    while len(seconds) < wanted + SPARE_SECONDS:
        cpu, machine, started = cpu_seconds(pid), psutil.cpu_times(), time.perf_counter()
        throughput = next(rates)
        busy = (cpu_seconds(pid) - cpu) / (time.perf_counter() - started)
        seconds.append(Second(stolen_since(machine), throughput, busy))
        if sum(second.stolen <= MOST_STOLEN for second in seconds) == wanted:
            break
    return sorted(seconds)[:wanted]


def _rates(rig: Rig, dsn: str, arguments: list[str]) -> Generator[float, None, None]:
    """pgbench's transactions in each second, until it is closed."""
    command = [str(rig.server.binaries / "pgbench"), *arguments]
    command += ["--progress=1", f"--time={LONGEST_SECONDS}", dsn]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        try:
            for line in process.stderr or ():
                if found := re.match(rb"progress: .* ([\d.]+) tps", line):
                    yield float(found[1])
                elif b"error" in line:
                    raise LaunchError(f"pgbench failed:\n{line.decode()}")
            raise LaunchError("pgbench ended early")
        finally:
            process.send_signal(signal.SIGALRM)  # which tells it that its time is up
            process.communicate()


def once(target: Target, transaction: Callable[[psycopg.Connection[Any]], object]) -> Sample:
    """Measures one long transaction, without its login."""
    with target.connect() as connection:
        cpu, started = cpu_seconds(target.pid), time.perf_counter()
        transaction(connection)
        elapsed = time.perf_counter() - started
        return Sample(1 / elapsed, elapsed, cpu_seconds(target.pid) - cpu)


def narrow_rows(rig: Rig, target: Target) -> Sample:
    query = f"SELECT generate_series(1, {rig.sized(2_000_000)})"
    return once(target, lambda connection: connection.execute(query))


def wide_rows(rig: Rig, target: Target) -> Sample:
    query = f"SELECT repeat('x', 10000) FROM generate_series(1, {rig.sized(40_000)})"
    return once(target, lambda connection: connection.execute(query))


def copy_in(rig: Rig, target: Target) -> Sample:
    def load(connection: psycopg.Connection[Any]) -> None:
        message = COPY_ROW * COPY_ROWS_PER_MESSAGE
        with connection.transaction(), connection.cursor().copy("COPY copied FROM STDIN") as copy:
            for _ in range(rig.sized(2_000_000 // COPY_ROWS_PER_MESSAGE)):
                copy.write(message)

    rig.server.execute("TRUNCATE copied", NAME)
    return once(target, load)


SELECT_ONLY = "--builtin=select-only"
PREPARED = "--protocol=prepared"
BULK = (
    Workload("narrow", "2 million narrow rows", narrow_rows),
    Workload("wide", "400 MB of wide rows", wide_rows),
    Workload("copy", "COPY in, 128 MB", copy_in),
)
WORKLOADS = (
    Workload("simple-1", "Select-only, simple, 1 client", pgbench(SELECT_ONLY, clients=1)),
    Workload(
        "prepared-1", "Select-only, prepared, 1 client", pgbench(SELECT_ONLY, PREPARED, clients=1)
    ),
    Workload("simple", "Select-only, simple", pgbench(SELECT_ONLY)),
    Workload("prepared", "Select-only, prepared", pgbench(SELECT_ONLY, PREPARED)),
    Workload("tpcb", "TPC-B", pgbench()),
    Workload("pipeline", "Pipeline of 10 reads", pgbench(PREPARED, script=pipeline_script(10))),
    *BULK,
    Workload("connect", "A connection per transaction", pgbench(SELECT_ONLY, "-C", clients=1)),
    Workload("unique", "SQL that never repeats", pgbench(script=NEVER_REPEATS)),
    Workload("tls", "Select-only, TLS on both sides", pgbench(SELECT_ONLY), tls=True),
    Workload("key", "TPC-B with a key", pgbench(script=KEYED_TPCB), uses_ledger=True),
    Workload("checks", "TPC-B with two checks", pgbench(), policy=CHECKS),
    Workload(
        "agent",
        "An agent's visit, every guard",
        pgbench("--connect", script=AGENT_STEP * AGENT_STEPS, clients=1),
        policy=EVERY_GUARD,
        uses_ledger=True,
    ),
    Workload(
        "far-read",
        "Select-only, every guard, 1 ms away",
        pgbench(SELECT_ONLY, clients=4),
        policy=EVERY_GUARD,
        uses_ledger=True,
        delay=DELAY,
    ),
    Workload(
        "far-tpcb",
        "TPC-B, every guard, 1 ms away",
        pgbench(script=KEYED_TPCB, clients=4),
        policy=EVERY_GUARD,
        uses_ledger=True,
        delay=DELAY,
    ),
)
