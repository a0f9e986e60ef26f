"""Failed allocations, leaks, and growth with the size of the job."""

import ctypes
import gc
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.optim.swa_utils import AveragedModel

import sparsecl_kernels as sk

from ..integration.layers import LAYERS
from .capped import measures_memory
from .measure import ALLOCATOR
from .workloads import WORKLOADS, workload

pytestmark = measures_memory


@pytest.fixture(scope="module")
def measured():
    command = [sys.executable, "-m", f"{__package__}.measure"]
    done = subprocess.run(
        command,
        cwd=Path(__file__).parents[2],
        env=os.environ | ALLOCATOR,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_failed_allocations_are_exceptions_and_ten_times_the_job_takes_ten_times_the_memory(measured):
    # torch's own failures are RuntimeErrors, and the kernels' are MemoryErrors.
    assert sum("MemoryError" in each for each in measured["failures"].values()) >= 3
    # A larger job may take another kernel, so there is room for half as much again.
    assert not {
        name: peaks for name, peaks in measured["peaks"].items() if peaks[1] > 15 * (peaks[0] + 2**19)
    }


class _MallocInfo(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t) for name in ("a", "b", "c", "d", "mapped", "e", "f", "used", "g", "h")
    ]


def held():
    """malloc's bytes in use, and Python's own objects."""
    report = getattr(ctypes.CDLL(None), "mallinfo2", None) or pytest.skip("needs glibc 2.33")
    report.restype = _MallocInfo
    gc.collect()
    sys._clear_type_cache()  # it holds the names of attributes
    info = report()
    return info.mapped + info.used, sys.getallocatedblocks()


def assert_no_leak(steps, *jobs):
    """The smallest leak is a block of 32 bytes, or an object, at each step of one job."""
    for count in *[5] * 5, steps:  # jobs share scratch blocks, which take some rounds to reach their sizes
        before = held()
        for job in jobs:
            for _ in range(count):
                job()
    nbytes, objects = (now - then for now, then in zip(held(), before, strict=True))
    assert nbytes < 16 * steps + (64 << 10)
    assert objects < steps / 2


def training(model, x):
    optimizer = torch.optim.SGD([x, *model.parameters()], lr=1e-6)

    def job():
        optimizer.zero_grad()
        model(x).to_dense().sum().backward()
        optimizer.step()

    return job


def changing_structures():
    """Each call leaves plans behind for indices that are then replaced, or written to."""
    sparse, masked = sk.nn.SparseLinear(64, 64, density=0.1), sk.nn.MaskedLinear(64, 64)
    model, x = torch.nn.Sequential(sparse, masked), torch.randn(32, 64)
    average, written = AveragedModel(model, use_buffers=True), sk.nn.SparseLinear(64, 64, density=0.1)
    train, mask = training(model, x), torch.rand(64, 64) < 0.1

    def job():
        sparse.rewire_()
        masked.set_mask(mask)
        train()
        average.update_parameters(model)
        written.state_dict()["col"].add_(0)
        written(average(x))

    return job


@pytest.mark.parametrize("steps", [200, pytest.param(10_000, marks=pytest.mark.slow)])
def test_training_leaks_nothing(steps):
    entries = {name.partition("-")[0]: entry for name, entry in LAYERS.items() if "finished" not in name}
    jobs = [training(entry.used(), torch.randn(entry.shape)) for entry in entries.values()]
    assert_no_leak(steps, changing_structures(), *jobs)


@pytest.mark.slow
def test_the_kernels_for_larger_sizes_leak_nothing():
    assert_no_leak(400, *(training(*workload(name)) for name in WORKLOADS))
