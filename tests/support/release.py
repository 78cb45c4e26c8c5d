"""The released pgguard, for tests of what it stored and of how it works beside today's.

release.pgguard("ledger", "install", "--dsn", db.admin_dsn)
proxy = guard(env=release.env())
"""

import os
import subprocess
import tarfile
import tempfile
from functools import cache
from io import BytesIO
from pathlib import Path

from support import PGGUARD, ROOT, missing, run

COMMIT = "cf2d075"


@cache
def folder():
    """The release's whole tree, extracted once for each user of this machine."""
    target = Path(tempfile.gettempdir(), f"pgguard-release-{COMMIT}-{os.getuid()}")
    if target.exists():
        return target
    command = ["git", "-c", f"safe.directory={ROOT}", "-C", ROOT, "archive", COMMIT]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode:
        missing(f"the history back to {COMMIT} (git fetch --unshallow)")
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        tree = Path(scratch, "tree")
        with tarfile.open(fileobj=BytesIO(archive.stdout)) as files:
            files.extractall(tree)
        try:
            tree.rename(target)
        except OSError:  # another worker may have been first
            if not target.exists():
                raise
    return target


def env():
    """The variables that make `python -m pgguard` run the release, uncompiled."""
    return {"PYTHONPATH": str(folder())}


def pgguard(*arguments, **settings):
    """Like `support.pgguard`, for the released command."""
    return run(*PGGUARD, *arguments, env={**os.environ, **env()}, **settings)
