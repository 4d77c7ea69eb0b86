"""How much memory there is, and keeping the process small where glibc's allocator would not."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import platform

_M_ARENA_MAX = -8  # of malloc.h


def physical_bytes() -> float:
    """Infinite where the system does not say."""
    if not hasattr(os, "sysconf"):
        return math.inf
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def share_one_heap() -> None:
    """glibc gives each thread a heap, and what is freed in one serves no other."""
    if libc := _glibc():
        libc.mallopt(_M_ARENA_MAX, 1)


def give_back_freed_memory() -> None:
    """It keeps the holes that many small arrays leave, and large ones do not fit there."""
    if libc := _glibc():
        libc.malloc_trim(0)


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
