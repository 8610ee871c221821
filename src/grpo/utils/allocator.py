"""Making large tensors cheap to allocate on Linux. It holds for the whole process."""

import ctypes
import os
import platform
from functools import cache

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # options of glibc's mallopt
KEPT_BYTES = 2**25  # larger blocks still go back, since they would seldom fit a gap in the heap
STEPS_BETWEEN_TRIMS = 4  # after a trim, the system clears every page again


def tune_allocator() -> None:
    """Call it before torch is imported. Settings in the environment are left as they are."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages
    chosen = any(name.startswith("MALLOC_") and name.endswith("_") for name in os.environ)
    if (libc := _glibc()) and not chosen and "GLIBC_TUNABLES" not in os.environ:
        # By default, freed tensors go back to the system, which clears them anew in every pass.
        libc.mallopt(_MMAP_THRESHOLD, KEPT_BYTES)
        libc.mallopt(_TRIM_THRESHOLD, -1)


def trim_heap_before(size: int) -> None:
    """Call it before allocating `size` bytes. A large block cannot reuse the heap's free gaps."""
    if size > 8 * KEPT_BYTES:
        trim_heap()


def trim_heap_if_due(step: int) -> None:
    """Return free memory every few steps. Fragmentation would make the heap grow without end."""
    if step % STEPS_BETWEEN_TRIMS == 0:
        trim_heap()


def trim_heap() -> None:
    if libc := _glibc():
        libc.malloc_trim(0)


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
