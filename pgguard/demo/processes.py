"""Child processes and folders that cannot outlive this process, however it ends."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Final, TypeVar

PATIENCE: Final = 60.0  # seconds for a server to start or stop, even on a loaded machine

Value = TypeVar("Value")


class LaunchError(Exception):
    """A server cannot be found, started or stopped. The message is for the user."""


def wait_for(condition: Callable[[], Value | None], what: str, timeout: float = PATIENCE) -> Value:
    """Poll until `condition` gives something true, and return that."""
    deadline = time.monotonic() + timeout
    pause = 0.002
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {what}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.05)
    return value


def forget_postgres_environment() -> None:
    """Keep PGHOSTADDR and its kin from steering connections away from the throwaway servers."""
    for name in list(os.environ):
        if name.startswith("PG") and name != "PGGUARD_PG_BIN":
            del os.environ[name]


class Tether:
    """Runs a shell script if this process dies without calling `release`, even by SIGKILL."""

    def __init__(self, script: str, argument: str) -> None:
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", f"read -r _ || {{ {script}; }}", "pgguard-tether", argument],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def release(self) -> None:
        if self._shell.returncode is None:
            self._shell.communicate(b"\n")


class Folder:
    """A private temporary folder."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="pgguard-"))
        # The pause lets a server that is stopped at the same moment finish writing there.
        self._tether = Tether('sleep 2; rm -rf -- "$1"', str(self.path))

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        self._tether.release()


class Child:
    """A process whose output is appended to `log`, and which `fatal` ends at once.

    It has a session of its own, so that Ctrl-C reaches only the parent, which stops its children
    in order.
    """

    def __init__(
        self, command: Sequence[str | Path], log: Path, fatal: signal.Signals, **settings: Any
    ) -> None:
        self._fatal = fatal
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stderr=output,
                start_new_session=True,
                **{"stdout": output, **settings},
            )
        self._tether = Tether(f'kill -s {fatal.name[3:]} "$1"', str(self.process.pid))

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    def wait(self) -> int:
        status = self.process.wait(PATIENCE)
        self._tether.release()
        return status

    def stop(self, how: signal.Signals) -> int:
        self.process.send_signal(how)
        return self.wait()

    def kill(self) -> int:
        return self.stop(self._fatal)
