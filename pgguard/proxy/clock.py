"""Seconds since the Unix epoch, on a clock that never steps."""

from time import monotonic, time
from typing import Final

_EPOCH: Final = time() - monotonic()


def now() -> float:
    return monotonic() + _EPOCH
