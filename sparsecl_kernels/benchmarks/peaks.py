"""Peak memory, as the operating system counts it, of work done in a process of its own."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch

from ..runtime.memory import process_peak_bytes
from ..runtime.timer import Contender


class Peak(NamedTuple):
    """The whole process's bytes once the work was built, and once it had run."""

    built: int
    run: int


def measure_peak(build: Callable[[], Contender]) -> Peak:
    """`build` must pickle."""
    # A process that was spawned directly would inherit this one's peak.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_build_and_run, build, torch.get_num_threads()).result()


def _build_and_run(build: Callable[[], Contender], threads: int) -> Peak:
    torch.set_num_threads(threads)
    run = build()
    built = process_peak_bytes()
    run()
    return Peak(built, process_peak_bytes())
