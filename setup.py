"""Compiles the modules that run for every message, where a C compiler is at hand.

PGGUARD_COMPILE=0 never compiles, and PGGUARD_COMPILE=1 fails rather than go without.
"""

import os
import shlex
import shutil
import sysconfig
from pathlib import Path

from setuptools import setup

HOT_MODULES = [
    "ledger/survey.py",
    "policy/catalogs.py",
    "policy/name_rules.py",
    "policy/patterns.py",
    "policy/permissions.py",
    "policy/refusal.py",
    "policy/rehearsal.py",
    "policy/rules.py",
    "policy/standing.py",
    "policy/verdicts.py",
    "proxy/clock.py",
    "proxy/link.py",
    "proxy/relay.py",
    "session/[!_]*.py",
    "sql/[!_]*.py",
    "wire/frames.py",
    "wire/inbox.py",
    "wire/tags.py",
]


def can_compile() -> bool:
    compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc")[0]
    headers = Path(sysconfig.get_paths()["include"], "Python.h")
    return shutil.which(compiler) is not None and headers.exists()


def extensions() -> list:
    wanted = os.environ.get("PGGUARD_COMPILE")
    if wanted == "0" or (wanted != "1" and not can_compile()):
        return []
    from mypyc.build import mypycify

    paths = sorted(str(path) for pattern in HOT_MODULES for path in Path("pgguard").glob(pattern))
    # The libraries are absent from the build's environment; `make lint` checks against them.
    options = ["--config-file=", "--ignore-missing-imports", "--follow-imports=silent"]
    return mypycify([*options, *paths], opt_level="2", debug_level="0", group_name="pgguard.hot")


setup(ext_modules=extensions())
