"""Finds Postgres's server programs. As a script, it prints their folder or exits 1.

The set-up scripts run this file before anything is installed, so it uses the standard library only.
"""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Final

SETTING: Final = "PGGUARD_PG_BIN"
PACKAGED: Final = (
    "usr/lib/postgresql/*/bin",  # Debian, Ubuntu
    "usr/pgsql-*/bin",  # Red Hat
    "opt/homebrew/opt/postgresql*/bin",
    "usr/local/opt/postgresql*/bin",
    "home/linuxbrew/.linuxbrew/opt/postgresql*/bin",
)


def find_binaries() -> Path:
    """The folder that holds `initdb` and `postgres`."""
    if chosen := os.environ.get(SETTING):
        if not _holds_server(Path(chosen)):
            raise FileNotFoundError(f"{SETTING} is {chosen}, which has no initdb and postgres")
        return Path(chosen).absolute()
    for folder in _candidates():
        if _holds_server(folder):
            return folder
    raise FileNotFoundError(
        "found no Postgres server: install one (apt install postgresql, brew install postgresql@18)"
        f" or set {SETTING} to the folder that holds initdb"
    )


def _candidates() -> Iterator[Path]:
    if initdb := shutil.which("initdb"):
        yield Path(initdb).resolve().parent
    if pg_config := shutil.which("pg_config"):
        answer = subprocess.run([pg_config, "--bindir"], capture_output=True, text=True)
        if answer.returncode == 0:
            yield Path(answer.stdout.strip())
    for pattern in PACKAGED:
        yield from sorted(Path("/").glob(pattern), key=_version, reverse=True)


def _version(folder: Path) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", folder.parent.name)]


def _holds_server(folder: Path) -> bool:
    return all(os.access(folder / name, os.X_OK) for name in ("initdb", "postgres"))


if __name__ == "__main__":
    try:
        print(find_binaries())
    except FileNotFoundError as error:
        sys.exit(str(error))
