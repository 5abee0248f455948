"""Tuning glibc's allocator to reuse freed memory between steps."""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def disable_heap_trimming() -> None:
    """By default glibc unmaps freed feature maps, and the resulting page faults take a sixth of a CPU step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_TRIM_THRESHOLD, 512 * 2**20)
