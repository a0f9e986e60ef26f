"""Measuring the costs by which the CPU routes are chosen."""

import json
import statistics
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from ...ops.machine import machine_of
from ...ops.routing import Work
from ...ops.routing.table import arithmetic_of
from ...runtime.extension import kernels
from ..environment import describe_environment
from ..sweep.trial import using_threads
from .fitting import Sample, calibrated_dtypes, drawn_calls, fit, measure, regret


class Check(NamedTuple):
    """How costs from four fifths of the calls did on the others: the chosen route's time over the best."""

    dtype: str
    threads: int
    calls: int
    mean_regret: float
    worst_regret: float


def calibrate(
    path: Path, cases: int, progress: Callable[[Sequence[int], Callable[[int], str]], Iterable[int]]
) -> list[Check]:
    """Writes this CPU's costs, on one thread and on torch's number of them, from `cases` sizes of each op."""
    costs: dict[str, dict[str, Work]] = {}
    checks = []
    for dtype in calibrated_dtypes():
        machine, name = machine_of(kernels(), dtype), str(dtype).removeprefix("torch.")
        for threads in sorted({1, torch.get_num_threads()}):
            with using_threads(threads), torch.no_grad():
                numbers = progress(range(cases), f"{name}, threads: {threads}".format)
                samples = [
                    measure(call, machine) for number in numbers for call in drawn_calls(number, dtype)
                ]
            for stage, terms in fit(samples).items():
                costs.setdefault(arithmetic_of(stage, machine), {}).setdefault(str(threads), {})[stage] = (
                    terms
                )
            checks.append(Check(name, threads, len(samples), *_held_out_regret(samples)))
    record = {"environment": describe_environment(), "checks": [check._asdict() for check in checks]}
    path.write_text(json.dumps(record | {"nanoseconds": costs}) + "\n")
    return checks


def _held_out_regret(samples: Sequence[Sample]) -> tuple[float, float]:
    split = len(samples) * 4 // 5
    costs = fit(samples[:split])
    regrets = [regret(sample, costs) for sample in samples[split:]]
    return round(statistics.geometric_mean(regrets), 3), round(max(regrets), 2)
