"""Makes the C library give the memory of a large message back when it is freed."""

import ctypes
import platform

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_OWN_MAPPING_BYTES = 1024 * 1024


def return_large_blocks() -> None:
    """Left alone, glibc learns to keep blocks of up to 32 MiB in its heap, which seldom shrinks."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _OWN_MAPPING_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 4 * _OWN_MAPPING_BYTES)
