"""What the tests share. Import it as `from support import wait_until`."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from pgguard.demo.bank import INCIDENTS
from pgguard.demo.binaries import find_binaries
from pgguard.demo.processes import wait_for

ROOT = Path(__file__).parents[2]
PGGUARD = [sys.executable, "-P", "-m", "pgguard"]


def wait_until(condition, what="a condition", timeout=30):
    """Poll until `condition()` is true and return its value, or raise TimeoutError.

    wait_until(lambda: db.sessions() == [], "the session to close")
    """
    return wait_for(condition, what, timeout)


def missing(what):
    """Skip the test for want of `what`. CI installs everything, so there it fails."""
    if os.environ.get("CI", "").lower() in ("true", "1"):
        pytest.fail(f"{what} is not installed")
    pytest.skip(f"{what} is not installed")


def program(name):
    """The path of a program: `program("psql")`, `program("helm")`. See `missing`.

    Postgres's own programs come from the same folder as the server under test.
    """
    folders = [Path(sys.executable).parent, os.environ["PATH"], "/usr/sbin"]
    if name == "psql" or name.startswith(("pg_", "pgbench")):
        with suppress(FileNotFoundError):
            folders.insert(0, find_binaries())
    return shutil.which(name, path=os.pathsep.join(map(str, folders))) or missing(name)


def run(*command, **settings):
    """Run a program to its end, with its output as text: `run(program("pg_dump"), dsn).stdout`."""
    defaults = {"capture_output": True, "text": True, "timeout": 100}
    return subprocess.run([str(part) for part in command], **{**defaults, **settings})


def pgguard(*arguments, **settings):
    """Run the real command: `pgguard("policy", "check", path).returncode`."""
    return run(*PGGUARD, *arguments, **settings)


def psql(dsn, *arguments, **settings):
    """Run psql with bare output: `psql(dsn, "-v", "ON_ERROR_STOP=1", "-f", incident(1))`."""
    return run(program("psql"), "-X", "-w", "-A", "-t", "-d", dsn, *arguments, **settings)


def incident(number):
    """The path of an incident's SQL file."""
    (path,) = INCIDENTS.glob(f"{number}-*.sql")
    return path
