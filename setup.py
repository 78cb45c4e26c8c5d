"""Compiles the modules that run for every message, where a C compiler is at hand.

PGGUARD_COMPILE=0 never compiles, and PGGUARD_COMPILE=1 fails rather than go without.
PGGUARD_OPTIMIZE=0 compiles the same C sooner and unoptimized, for tests.
"""

import os
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup

HOT_MODULES = {
    "evidence": "counters from_server model",
    "policy/commit": "losses undoing verdict",
    "policy/decide": "block exemptions name_rules permissions pins plan refusal rules verdicts"
    " wrapping",
    "proxy": "clock link relay",
    "schema": "calls",
    "session": "context machine open_transaction reloading services timers",
    "session/client": "admission answers express extended masking replies requests simple texts",
    "session/commit": "gathering phases",
    "session/guards": "applying approval checks counting first_values guard_set journal keys"
    " ledger memory modes repeats requesting reshaping scope sweeps temporary transcript work",
    "session/record": "agents attempt client_scope events recorder usage",
    "session/state": "clock deadlines dialect fence inbox internal masks names outbox queue request"
    " server settings",
    "session/transaction": "bare_names commit in_flight lifecycle pins principal read_savepoint"
    " runner waiting wrappers",
    "sql": "analysis classify commands conditions contents facts functions keys lexer parser"
    " reader settings shape statement_types versions",
    "sql/masking": "rewritten",
    "wire": "frames inbox outgoing tags values",
}
COLD_PATHS = "pgguard/cold.h"
# Paths that raise make the smallest method look too large to inline. Clang ignores a --param.
TUNING = ["-fno-plt", "-include", COLD_PATHS]
TUNING += ["--param", "max-inline-insns-auto=60", "--param", "inline-unit-growth=60"]


def can_compile() -> bool:
    compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc")[0]
    headers = Path(sysconfig.get_paths()["include"], "Python.h")
    return shutil.which(compiler) is not None and headers.exists()


def extensions() -> list:
    wanted = os.environ.get("PGGUARD_COMPILE")
    if wanted == "0" or (wanted != "1" and not can_compile()):
        return []
    # pip runs this file three times, and the first two want only the metadata.
    if {"egg_info", "dist_info"} & set(sys.argv):
        return []
    from mypyc.build import mypycify

    paths = [
        f"pgguard/{package}/{module}.py"
        for package, modules in HOT_MODULES.items()
        for module in modules.split()
    ]
    # The libraries are absent from the build's environment; `make lint` checks against them.
    options = ["--config-file=", "--ignore-missing-imports", "--follow-imports=silent"]
    level = os.environ.get("PGGUARD_OPTIMIZE", "2")
    modules = mypycify(
        [*options, *paths], opt_level=level, debug_level="0", group_name="pgguard.hot"
    )
    for module in modules:
        module.extra_compile_args = [*module.extra_compile_args, *TUNING]
        module.depends = [*module.depends, COLD_PATHS]
    return [*modules, Extension("pgguard.proxy.descriptors", ["pgguard/proxy/descriptors.c"])]


setup(ext_modules=extensions(), options={"build_ext": {"parallel": 2}})
