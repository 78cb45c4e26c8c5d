"""Past releases of pgguard, for tests of what they stored.

release.FIRST.pgguard("ledger", "install", "--dsn", db.admin_dsn)
proxy = guard(env=release.LAST.env())
"""

import os
import subprocess
import tarfile
import tempfile
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

from support import PGGUARD, ROOT, missing, run


@dataclass(frozen=True)
class Release:
    commit: str

    def folder(self):
        """The release's whole tree, extracted once for each user of this machine."""
        target = Path(tempfile.gettempdir(), f"pgguard-release-{self.commit}-{os.getuid()}")
        if target.exists():
            return target
        command = ["git", "-c", f"safe.directory={ROOT}", "-C", ROOT, "archive", self.commit]
        archive = subprocess.run(command, capture_output=True)
        if archive.returncode:
            missing(f"the history back to {self.commit} (git fetch --unshallow)")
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

    def env(self):
        """The variables that make `python -m pgguard` run the release, uncompiled."""
        return {"PYTHONPATH": str(self.folder())}

    def pgguard(self, *arguments, **settings):
        """Like `support.pgguard`, for the released command."""
        return run(*PGGUARD, *arguments, env={**os.environ, **self.env()}, **settings)


FIRST = Release("cf2d075")  # ledger format 1
LAST = Release("28376a2")  # ledger format 2
