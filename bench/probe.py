"""The latency of small reads while something else goes on."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import quantiles

from bench.report import duration
from bench.rig import Rig, Target
from bench.workloads import SELECT_ONLY
from pgguard.demo.processes import Child, LaunchError, wait_for

PROBES_A_SECOND = 500
LONGEST_SECONDS = 3_600


@contextmanager
def probing(rig: Rig, target: Target) -> Iterator[list[str]]:
    """Sends reads on a schedule. Afterwards the list holds their median, 99th centile and worst."""
    output = rig.folder / "probe-output"
    output.write_text("")
    command = [str(rig.server.binaries / "pgbench"), SELECT_ONLY, "--no-vacuum", "--log"]
    command += [f"--rate={PROBES_A_SECOND}", f"--time={LONGEST_SECONDS}", "--progress=1"]
    command += [f"--log-prefix={rig.folder / 'probe'}", target.dsn]
    pgbench = Child(command, output, signal.SIGKILL)
    figures: list[str] = []
    try:
        wait_for(lambda: "progress" in output.read_text() or not pgbench.running, "pgbench")
        (log,) = rig.folder.glob("probe.*")
        yield figures
    finally:
        status = pgbench.stop(signal.SIGALRM)  # which tells it that its time is up
    if status != 0:
        raise LaunchError(f"pgbench failed:\n{output.read_text()[-2000:]}")
    # The reads of the first second came before the block began.
    lines = log.read_text().splitlines()
    lines = lines[min(PROBES_A_SECOND, len(lines) - 2) :]
    log.unlink()
    latencies = [int(line.split()[2]) / 1e6 for line in lines]
    percentiles = quantiles(latencies, n=100, method="inclusive")
    figures += [duration(each) for each in (percentiles[49], percentiles[98], max(latencies))]
