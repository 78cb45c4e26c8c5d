"""What a proxy and its child processes use, as Linux accounts for it."""

import re
import time
from contextlib import suppress
from pathlib import Path

import psutil

_CPUCLOCK_SCHED = 2


def _family(pid: int) -> list[psutil.Process]:
    parent = psutil.Process(pid)
    return [parent, *parent.children(recursive=True)]


def cpu_seconds(pid: int) -> float:
    """User and system time so far. /proc counts in ticks, so it serves only for dead children."""
    total = 0.0
    for process in _family(pid):
        with suppress(psutil.NoSuchProcess, OSError):
            reaped = process.cpu_times()
            clock = (~process.pid << 3) | _CPUCLOCK_SCHED  # as clock_getcpuclockid(3) gives
            total += time.clock_gettime(clock) + reaped.children_user + reaped.children_system
    return total


def resident_bytes(pid: int) -> int:
    return sum(process.memory_info().rss for process in _family(pid))


def peak_resident_bytes(pid: int) -> int:
    statuses = [Path(f"/proc/{process.pid}/status").read_text() for process in _family(pid)]
    return 1024 * sum(int(kb) for kb in re.findall(r"VmHWM:\s*(\d+)", "".join(statuses)))
