"""Times every route of drawn calls, and fits the cost of each term to the times."""

import statistics
import time
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import NamedTuple

import numpy
import torch
from scipy.optimize import nnls

from ...ops.machine import Machine, machine_of
from ...ops.routing import Work, forcing
from ...runtime.extension import kernels
from ...runtime.timer import Contender
from ..sweep.draw import Draw
from .calls import OPS, RoutedCall

_ENOUGH = 1.5e-3  # seconds of calls to a route
_MOST_CALLS = 9


class Timing(NamedTuple):
    work: Work
    seconds: float


Sample = dict[Enum, Timing]  # of one call


def calibrated_dtypes() -> list[torch.dtype]:
    """One for each way in which this CPU multiplies."""
    dtypes = torch.float16, torch.bfloat16, torch.float32
    return list({machine_of(kernels(), dtype): dtype for dtype in dtypes}.values())


def drawn_calls(number: int, dtype: torch.dtype) -> Iterator[RoutedCall]:
    torch.manual_seed(number)
    for calls in OPS:
        draw = Draw(f"{calls.__name__} {number}", torch.device("cpu"), 1)
        draw.dtype, draw.backward = dtype, False
        draw.avx2 = machine_of(kernels(), dtype).library_arithmetic == "converted"  # which bounds the sizes
        yield from calls(draw)


def measure(call: RoutedCall, machine: Machine) -> Sample:
    sample = {}
    for route, work in call.router.routes(machine, *call.sizes).items():
        with forcing(route):
            sample[route] = Timing(work, _seconds(call.run))
    return sample


def _seconds(run: Contender) -> float:
    run()  # makes the plan
    seconds: list[float] = []
    while len(seconds) < 2 or (sum(seconds) < _ENOUGH and len(seconds) < _MOST_CALLS):
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    return statistics.median_low(seconds)


def fit(samples: Sequence[Sample]) -> Work:
    """Nanoseconds, by non-negative least squares on the relative error.

    A route counts for less the further it is behind, since only an error near the front changes a choice.
    """
    timings = [(timing, _best(sample)) for sample in samples for timing in sample.values()]
    names = {(stage, term) for timing, _ in timings for stage, terms in timing.work.items() for term in terms}
    columns = {name: column for column, name in enumerate(sorted(names))}
    amounts = numpy.zeros((len(timings), len(columns)))
    for row, (timing, _) in zip(amounts, timings, strict=True):
        for stage, terms in timing.work.items():
            row[[columns[stage, term] for term in terms]] = list(terms.values())
    seconds, best = numpy.array([(timing.seconds, best) for timing, best in timings]).T
    # Measuring errors by the time alone would favour estimates that are too low.
    expected = seconds
    for _ in range(2):
        weights = numpy.sqrt(best / seconds / (seconds * expected))
        weighted = amounts * weights[:, None]
        scales = numpy.linalg.norm(weighted, axis=0).clip(min=1e-30)
        fitted = nnls(weighted / scales, seconds * weights, maxiter=50 * len(columns))[0] / scales
        expected = (amounts @ fitted).clip(seconds / 4, seconds * 4)
    costs: Work = {}
    for (stage, term), column in columns.items():
        costs.setdefault(stage, {})[term] = float(f"{fitted[column] * 1e9:.3g}")
    return costs


def regret(sample: Sample, costs: Work) -> float:
    """The time of the route that `costs` choose, over that of the fastest."""

    def estimate(timing: Timing) -> float:
        stages = timing.work.items()
        return sum(amount * costs[stage][term] for stage, terms in stages for term, amount in terms.items())

    return min(sample.values(), key=estimate).seconds / _best(sample)


def _best(sample: Sample) -> float:
    return min(timing.seconds for timing in sample.values())
