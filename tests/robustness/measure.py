"""Prints, as JSON, what must be measured in a process whose allocator keeps nothing back."""

import ctypes
import json
import sys
from collections import Counter
from pathlib import Path

import torch

from .capped import memory_cap, status_bytes
from .workloads import WORKLOADS, step, workload

ALLOCATOR = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": "16384", "MALLOC_TOP_PAD_": "0"}


def peak_bytes(name, scale):
    """Of building the model and taking a step."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status_bytes("VmRSS")
    step(*workload(name, scale))
    return status_bytes("VmHWM") - before


def outcomes_under_caps(name):
    """From almost no spare memory up to enough. A crash ends the process."""
    step(*workload(name, 10))  # oneDNN crashes if it runs out while it generates code for new sizes
    model, x = workload(name, 10)
    outcomes, spare, got = Counter(), 1 << 18, None
    while got is None:
        try:
            with memory_cap(spare):
                got = step(model.eval(), x)
        except (MemoryError, RuntimeError) as error:
            outcomes[type(error).__name__] += 1
        spare += spare // 3
    torch.testing.assert_close(got, step(model, x))
    return outcomes


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(2)
    for name in WORKLOADS:  # starts the threads, and loads what torch loads late
        step(*workload(name))
    failures = {name: outcomes_under_caps(name) for name in WORKLOADS}
    peaks = {name: [peak_bytes(name, scale) for scale in (4, 40)] for name in WORKLOADS}
    json.dump({"failures": failures, "peaks": peaks}, sys.stdout)
