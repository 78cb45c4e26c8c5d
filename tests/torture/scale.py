"""How long the torture tests run. The defaults are the short forms that CI runs.

With `-n 2 --dist loadgroup`, a long form is split into a shard for each worker, each with a seed
and an equal part of the work.
"""

import os

import pytest


def _setting(name, default):
    return int(os.environ.get(f"TORTURE_{name}", default))


IS_LONG = any(name.startswith("TORTURE_") for name in os.environ)
SHARDS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)) if IS_LONG else 1


def _share(name, default):
    return -(-_setting(name, default) // SHARDS)


SEED = _setting("SEED", 1)
PROGRAMS = _share("PROGRAMS", 400)
CANCELS = _share("CANCELS", 60)
SCHEDULES = _share("SCHEDULES", 96)
FAULTS = _share("FAULTS", 27)
UNDOS = _setting("UNDOS", 60)
EFFECTS = _setting("EFFECTS", 30)
SOAK_SECONDS = _setting("SOAK_SECONDS", 0)
SOAK_CONNECTIONS = _setting("SOAK_CONNECTIONS", 200)
SHRINK = _setting("SHRINK", 0)
KEEP_GOING = _setting("KEEP_GOING", 0)

sharded = pytest.mark.parametrize(
    "seed",
    [pytest.param(f"{SEED}.{n}", marks=pytest.mark.xdist_group(str(n))) for n in range(SHARDS)],
)


def shortfalls(reached, floors, runs):
    """The paths reached less often than their floors, which are for 1,000 runs."""
    return {path: reached[path] for path in floors if reached[path] < floors[path] * runs / 1000}
