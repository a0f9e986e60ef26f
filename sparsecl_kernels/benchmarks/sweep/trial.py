"""One drawn case: how it is named, chosen and run."""

import gc
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice

import torch

from ...runtime.timer import Contender, time_contenders
from ..case import Case, describe_failure, time_race
from ..select import words_of
from .draw import Draw, Drawn
from .ops import OPS

SMALL_CALL = 100e-6  # below this, the cost of calling matters as much as the kernel

_DRAWS_AN_OP = 1000
_WORTH_TWO_THREADS = 500e-6


@dataclass(frozen=True)
class Outcome:
    """`speedup` is over the `best` baseline. A case with a `failure` has no figures.

    `two_threads` is a large CPU case's gain over one thread, and `host_seconds` what a small GPU case
    costs the host.
    """

    family: str
    label: str
    seconds: Mapping[str, float] = field(default_factory=dict)
    best: str = ""
    speedup: float = 0
    first_call: float = 0
    two_threads: float | None = None
    host_seconds: Mapping[str, float] | None = None
    failure: str = ""


@dataclass(frozen=True)
class Trial:
    """The `number`th case of an op under a seed. It is the same whatever else the sweep holds."""

    seed: int
    op: str
    number: int
    device: torch.device
    scale: float = 1

    @property
    def family(self) -> str:
        return OPS[self.op][0]

    def draw(self) -> tuple[Draw, Drawn, str]:
        """With the label."""
        draw = Draw(f"{self.seed} {self.op} {self.number}", self.device, self.scale)
        drawn = OPS[self.op][1](draw)
        return draw, drawn, f"{self.op} #{self.number}: {drawn.sizes}, {draw}"

    def run(self, budget: float) -> Outcome:
        draw, drawn, label = self.draw()
        threads = 1 if draw.one_thread else torch.get_num_threads()
        try:
            with using_threads(threads), torch.set_grad_enabled(draw.backward):
                return self._measure(draw, drawn, label, budget)
        except Exception as error:  # of any kind: a drawn case is here to find them
            return Outcome(self.family, label, failure=describe_failure(error))
        finally:
            gc.collect(0)

    def _measure(self, draw: Draw, drawn: Drawn, label: str, budget: float) -> Outcome:
        torch.manual_seed(self.number)
        comparison, on_cpu = drawn.build(), self.device.type == "cpu"
        race = comparison.race(draw.backward, draw.way == "compiled")
        first_call = _once(race.ours)
        race.verify()
        result = time_race(Case(self.family, label, lambda _: race), race, self.device, budget)
        best = min(comparison.baselines.keys() & result.speedups.keys(), key=result.seconds.__getitem__)
        outcome = Outcome(self.family, label, result.seconds, best, result.speedups[best].median, first_call)
        if on_cpu and torch.get_num_threads() > 1 and result.seconds["ours"] > _WORTH_TWO_THREADS:
            return replace(outcome, two_threads=_gain_from_two_threads(race.ours, budget))
        if not on_cpu and result.seconds[best] <= SMALL_CALL:
            host = time_race(result.case, replace(race, on_host=True), self.device, budget)
            return replace(outcome, host_seconds=host.seconds)
        return outcome


def choose_trials(
    seed: int, device: torch.device, queries: Sequence[str], without: Sequence[str], count: int, scale: float
) -> list[Trial]:
    """The first `count` cases, an op at a time, that any query names and whose labels lack `without`."""
    wanted, unwanted = [words_of(query) for query in queries or [""]], words_of(" ".join(without))
    names = OPS.keys() | {family for family, _ in OPS.values()}
    ops = [op for op, (family, _) in OPS.items() if any(words & names <= {op, family} for words in wanted)]

    def is_chosen(trial: Trial) -> bool:
        words = words_of(f"{trial.family} {trial.draw()[2]}")
        return not words & unwanted and any(each <= words for each in wanted)

    trials = (Trial(seed, op, number, device, scale) for number in range(_DRAWS_AN_OP) for op in ops)
    if chosen := list(islice(filter(is_chosen, trials), count)):
        return chosen
    raise ValueError(
        f"no drawn case matches: name a family or an op ({', '.join(sorted(names))}), or words from --list"
    )


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


def _gain_from_two_threads(run: Contender, budget: float) -> float:
    """In turns of several calls, since a change of threads makes torch rebuild its pools."""
    seconds: dict[int, list[float]] = {1: [], 2: []}
    for threads in 1, 2, 1, 2:
        with using_threads(threads):
            seconds[threads] += time_contenders({"ours": run}, torch.device("cpu"), budget / 4)["ours"]
    return statistics.median(seconds[1]) / statistics.median(seconds[2])


def _once(run: Contender) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start
