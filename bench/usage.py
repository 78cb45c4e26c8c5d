"""What a proxy and its child processes use, as Linux accounts for it."""

import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

_CPUCLOCK_SCHED = 2
_LISTING_SECONDS = 0.25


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


def stolen_since(before: Any) -> float:
    """The share of CPU time that the hypervisor has withheld since this `psutil.cpu_times()`."""
    after = psutil.cpu_times()
    return float((after.steal - before.steal) / max(sum(after) - sum(before), 1e-9))


class Family:
    """A process and its children, for sampling often. Listing children is slow, so it is rarer."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._members = _family(pid)
        self._listed = time.monotonic()

    def resident_bytes(self) -> int:
        if time.monotonic() - self._listed > _LISTING_SECONDS:
            self._members, self._listed = _family(self._pid), time.monotonic()
        total = 0
        for process in self._members:
            with suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
        return total


def resident_bytes(pid: int) -> int:
    return Family(pid).resident_bytes()


def peak_resident_bytes(pid: int) -> int:
    statuses = [Path(f"/proc/{process.pid}/status").read_text() for process in _family(pid)]
    return 1024 * sum(int(kb) for kb in re.findall(r"VmHWM:\s*(\d+)", "".join(statuses)))
