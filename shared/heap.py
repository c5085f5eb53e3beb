"""Makes glibc give freed memory back to the system. With any other C library, these functions do nothing."""

from __future__ import annotations

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_FIRST_BYTES, _LAST_BYTES = 2**17, 2**25  # where glibc's own threshold starts, and the most that it grows to
_tunable = False


def own_process() -> None:
    """Allows changes to the allocator's settings. Only Cutline's commands do, since those hold for the whole process."""
    global _tunable
    _tunable = True


def trim() -> None:
    if _libc:
        _libc.malloc_trim(0)


@contextmanager
def returning_large_blocks() -> Iterator[None]:
    """Makes glibc return each large block as it is freed, for making an engine.

    That copies the weights several times, and the holes would otherwise add a fifth to the peak and then stay.
    """
    if _libc and _tunable:
        _libc.mallopt(_MMAP_THRESHOLD, _FIRST_BYTES)
    try:
        yield
    finally:
        if _libc and _tunable:
            _libc.mallopt(_MMAP_THRESHOLD, _LAST_BYTES)
            _libc.mallopt(_TRIM_THRESHOLD, 2 * _LAST_BYTES)
        trim()
