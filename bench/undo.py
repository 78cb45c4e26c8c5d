"""How an undo's time and memory grow with the work."""

import re
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from bench.journal import watched
from bench.report import Spread, duration, table
from bench.rig import NAME, PGGUARD, Rig, Target

ROUNDS = 3
ROWS = 100_000  # and ten times as many, which is all of pgbench_accounts
WORK = {
    "UPDATE": "UPDATE pgbench_accounts SET abalance = abalance + 1 WHERE aid <= {}",
    "DELETE": "DELETE FROM pgbench_accounts WHERE aid <= {}",
}
BACKEND = "SELECT pid FROM pg_stat_activity WHERE query LIKE 'SELECT pgguard.undo(%'"
SAMPLE_SECONDS = 0.05


@dataclass(frozen=True)
class Run:
    seconds: float
    command_kb: int
    backend_kb: int  # its own memory, without the shared buffers that it has touched


def undoing(rig: Rig) -> str:
    count, rows = rig.sized(ROWS), []
    with watched(rig), rig.pgguard(policy="journal = true\n") as proxy:
        for title, statement in WORK.items():
            pairs = [
                [_undo(rig, proxy, statement.format(size)) for size in (count, 10 * count)]
                for _ in range(min(rig.rounds, ROUNDS))
            ]
            times = [duration(median(pair[size].seconds for pair in pairs)) for size in (0, 1)]
            ratio = Spread.of([large.seconds / small.seconds for small, large in pairs])
            command = max(large.command_kb for _, large in pairs)
            backend = max(large.backend_kb for _, large in pairs)
            rows.append([title, *times, str(ratio), f"{command >> 10} MB", f"{backend >> 10} MB"])
    sizes = [f"{size:,} rows" for size in (count, 10 * count)]
    return table("Time to undo", ["", *sizes, "Ratio", "Command's peak", "Backend's peak"], rows)


def _undo(rig: Rig, proxy: Target, statement: str) -> Run:
    with proxy.connect() as agent, agent.transaction():
        agent.execute(statement)
    with rig.server.connect(NAME) as connection:
        [(receipt_id,)] = connection.execute(
            "SELECT receipt_id FROM pgguard.journal_transactions ORDER BY recorded_at DESC LIMIT 1"
        )
        dsn = connection.info.dsn
        command = [rig.builds[PGGUARD], "undo", receipt_id, "--yes", "--dsn", dsn]
        # The clock starts again with the undo's statement, or Python's start would flatter it.
        started, backend, command_kb, backend_kb = time.perf_counter(), 0, 0, 0
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
            while process.poll() is None:
                if not backend and (found := connection.execute(BACKEND).fetchone()):
                    started, backend = time.perf_counter(), found[0]
                command_kb = max(command_kb, _status(process.pid, "VmHWM"))
                backend_kb = max(backend_kb, _status(backend, "RssAnon"))
                time.sleep(SAMPLE_SECONDS)
            seconds = time.perf_counter() - started
            if process.returncode:
                raise RuntimeError(f"the undo failed: {process.communicate()[0].decode()}")
        connection.execute("TRUNCATE pgguard.journal_rows, pgguard.journal_transactions")
        connection.execute("VACUUM pgbench_accounts")
    return Run(seconds, command_kb, backend_kb)


def _status(pid: int, field: str) -> int:
    """In kB, or 0 for a process that has ended."""
    with suppress(OSError):
        if found := re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()):
            return int(found[1])
    return 0
