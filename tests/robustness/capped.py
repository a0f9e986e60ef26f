"""Limits on this process, for the length of a block."""

import os
import resource
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

# AddressSanitizer reserves terabytes, holds freed memory back, and ends the process if `new` fails.
measures_memory = pytest.mark.skipif(
    sys.platform != "linux" or "asan" in os.environ.get("LD_PRELOAD", ""),
    reason="needs Linux's own allocator",
)


def status_bytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))


@contextmanager
def _limited(kind, most):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (most, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def memory_cap(spare_bytes):
    return _limited(resource.RLIMIT_AS, status_bytes("VmSize") + spare_bytes)


@contextmanager
def full_disk(file_bytes):
    """The system refuses to write past so many bytes of any file."""
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    try:
        with _limited(resource.RLIMIT_FSIZE, file_bytes):
            yield
    finally:
        signal.signal(signal.SIGXFSZ, handler)
