"""Sets the process up for a large job, whose arrays and objects are all replaced in each window."""

import ctypes
import gc
import platform

# At Python's 700, the objects that each window replaces have the collector go over all ranks again and again.
OBJECTS_BETWEEN_COLLECTIONS = 50_000
# Freed memory is kept up to about what the largest job needs for a window.
KEPT_BYTES = 1 << 30

# From malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def reuse_memory() -> None:
    """Call it before any thread starts.

    glibc gives each large array, and each thread's heap, back to the system as soon as it is free. Faulting
    them in again took a quarter of a large job's evaluation.
    """
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in ((_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, KEPT_BYTES)):
            ctypes.CDLL(None).mallopt(parameter, value)
