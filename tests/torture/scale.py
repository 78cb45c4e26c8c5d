"""How long the torture tests run. The defaults are the short forms that CI runs."""

import os


def _setting(name, default):
    return int(os.environ.get(f"TORTURE_{name}", default))


SEED = _setting("SEED", 1)
PROGRAMS = _setting("PROGRAMS", 600)
FAULTS = _setting("FAULTS", 24)
UNDOS = _setting("UNDOS", 60)
SOAK_SECONDS = _setting("SOAK_SECONDS", 0)
SOAK_CONNECTIONS = _setting("SOAK_CONNECTIONS", 200)
SHRINK = _setting("SHRINK", 0)
IS_LONG = any(name.startswith("TORTURE_") for name in os.environ)
