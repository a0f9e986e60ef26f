"""Memory, as the operating system counts it."""

import ctypes
import os
import resource
import sys


def machine_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def trim_heap() -> None:
    """Returns freed memory to the system. glibc would keep every gap between two live blocks."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def process_peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
