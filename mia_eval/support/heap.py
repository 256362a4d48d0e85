"""Keeps freed memory for the next batch."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

LARGEST_REUSED = 32 << 20  # glibc maps a larger block afresh each time. Made to keep those, it holds several times more
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_holders: list[object] = []


@contextmanager
def holding_memory() -> Iterator[None]:
    """glibc hands a batch's memory back to the system, and the page faults of the next can cost as much as its work.

    Afterwards the limits are those that glibc reaches by itself in a program with large arrays.
    """
    _holders.append(None)
    _trim_above((1 << 31) - 1)
    try:
        yield
    finally:
        _holders.pop()
        if not _holders:
            _trim_above(2 * LARGEST_REUSED)


def _trim_above(size: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, LARGEST_REUSED)
        mallopt(_M_TRIM_THRESHOLD, size)
