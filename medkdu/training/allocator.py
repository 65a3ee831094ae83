"""Stops glibc from giving each large activation back to the kernel, to be faulted in and zeroed again next step."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Afterwards the memory is given back, and the thresholds are the highest that glibc reaches by itself."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    # Older versions refuse the second. Anything larger is a whole batch of volumes, which would fragment the heap.
    libc.mallopt(_MMAP_THRESHOLD, 2**25)
    libc.mallopt(_MMAP_THRESHOLD, 2**29)
    try:
        yield
    finally:
        libc.mallopt(_TRIM_THRESHOLD, 2**26)
        libc.mallopt(_MMAP_THRESHOLD, 2**25)
        libc.malloc_trim(0)
