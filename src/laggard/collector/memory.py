"""Has glibc give freed memory back. Left alone, it keeps what each burst took, and a process seems to leak."""

import ctypes
import platform

from cachetools.func import ttl_cache

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def limit_heaps() -> None:
    """By default there are 8 heaps for each core, and each may keep 64 MB. Call it before threads start."""
    if _GLIBC:
        for option, value in ((_M_ARENA_MAX, 2), (_M_MMAP_THRESHOLD, 4 << 20), (_M_TRIM_THRESHOLD, 16 << 20)):
            _GLIBC.mallopt(option, value)


@ttl_cache(ttl=30)
def give_back() -> None:
    """At most twice a minute, since taking the pages again after each job would cost 7% of its time."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
