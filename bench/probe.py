"""The latency of small reads while something else goes on."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import quantiles
from tempfile import mkdtemp

from bench.report import duration
from bench.rig import Rig
from bench.workloads import LONGEST_SECONDS, SELECT_ONLY
from pgguard.demo.processes import Child, LaunchError, wait_for

PROBES_A_SECOND = 500


@contextmanager
def probing(rig: Rig, dsn: str, rate: int = PROBES_A_SECOND) -> Iterator[list[str]]:
    """Sends reads on a schedule. Afterwards the list holds their median, 99th centile and worst."""
    folder = Path(mkdtemp(dir=rig.folder))
    output = folder / "output"
    command = [str(rig.server.binaries / "pgbench"), SELECT_ONLY, "--no-vacuum", "--log"]
    command += [f"--rate={rate}", f"--time={LONGEST_SECONDS}", "--progress=1"]
    command += [f"--log-prefix={folder / 'probe'}", dsn]
    pgbench = Child(command, output, signal.SIGKILL)
    figures: list[str] = []
    try:
        wait_for(lambda: "progress" in output.read_text() or not pgbench.running, "pgbench")
        yield figures
    finally:
        status = pgbench.stop(signal.SIGALRM)  # which tells it that its time is up
    if status != 0:
        raise LaunchError(f"pgbench failed:\n{output.read_text()[-2000:]}")
    # The reads of the first second came before the block began.
    (log,) = folder.glob("probe.*")
    lines = log.read_text().splitlines()
    lines = lines[min(rate, len(lines) - 2) :]
    latencies = [int(line.split()[2]) / 1e6 for line in lines]
    percentiles = quantiles(latencies, n=100, method="inclusive")
    figures += [duration(each) for each in (percentiles[49], percentiles[98], max(latencies))]
