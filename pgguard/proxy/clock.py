"""Seconds since the Unix epoch, on a clock that never steps."""

from time import monotonic, time
from typing import Final

_EPOCH: Final = time() - monotonic()
_MONOTONIC: Final = monotonic


def now() -> float:
    return _MONOTONIC() + _EPOCH
