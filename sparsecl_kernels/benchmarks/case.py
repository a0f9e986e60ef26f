"""What a benchmark case is, and how one is checked and timed."""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..baselines.onednn import on_onednn
from ..runtime.timer import Contender, time_contenders
from ..runtime.torch_compat import tree_leaves

# The relative error allowed against a baseline, which has rounding errors of its own.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class Race:
    """Our public call and its baselines, on the same inputs. Each returns a tensor or a sequence of them.

    Ours must equal the first baseline, unless there is a `check`, which raises AssertionError if it is wrong.
    `nbytes` is the memory that each contender keeps, under "ours" and the baselines' names. `on_host` times
    how long a GPU call keeps the host, instead of the device.
    """

    ours: Contender
    baselines: Mapping[str, Contender]
    check: Callable[[], None] | None = None
    nbytes: Mapping[str, int] = field(default_factory=dict)
    on_host: bool = False

    def with_onednn(self, baseline: str, device: torch.device) -> "Race":
        """On a CPU, that baseline also races with its dense products on oneDNN."""
        quick = {f"{baseline} on oneDNN": on_onednn(self.baselines[baseline])} if device.type == "cpu" else {}
        return replace(self, baselines={**self.baselines, **quick})

    def verify(self) -> None:
        if self.check is not None:
            self.check()
        else:
            assert_matches(self.ours(), next(iter(self.baselines.values()))())


@dataclass(frozen=True)
class Case:
    """A race that is built only when it is run. Only `quick` cases run by default."""

    family: str
    label: str
    build: Callable[[torch.device], Race]
    device_type: str = "cpu"
    quick: bool = True


@dataclass(frozen=True)
class Speedup:
    """A baseline's time over ours: the median of the rounds, and their quartiles."""

    median: float
    low: float
    high: float


@dataclass(frozen=True)
class Result:
    """`speedups` has the fastest baseline first."""

    case: Case
    seconds: Mapping[str, float]
    speedups: Mapping[str, Speedup]
    nbytes: Mapping[str, int]

    @property
    def best(self) -> str:
        """The fastest baseline."""
        return next(iter(self.speedups))


def assert_matches(ours: object, theirs: object) -> None:
    for got, want in zip(tree_leaves(ours), tree_leaves(theirs), strict=True):
        if got.shape != want.shape:
            raise AssertionError(f"shape {tuple(got.shape)} where the baseline has {tuple(want.shape)}")
        error = _relative_error(got, want)
        if not error <= _TOLERANCE.get(got.dtype, 0):
            raise AssertionError(f"a relative error of {error:.2g} against the baseline")


def _relative_error(got: Tensor, want: Tensor) -> float:
    got, want = got.detach().double(), want.detach().double()
    return float((got - want).norm() / want.norm().clamp_min(1e-30))


def measure(case: Case, device: torch.device, budget: float = 1.0) -> Result:
    """Builds the case from a fixed seed, checks our answer, then times all for about `budget` seconds."""
    torch.manual_seed(0)
    race = case.build(device)
    race.verify()
    return time_race(case, race, device, budget)


def describe_failure(error: Exception) -> str:
    if isinstance(error, AssertionError):
        return f"WRONG ANSWER: {error}"
    return f"did not run: {type(error).__name__}: {error}"


def time_race(case: Case, race: Race, device: torch.device, budget: float) -> Result:
    clock = torch.device("cpu") if race.on_host else device
    rounds = time_contenders({"ours": race.ours, **race.baselines}, clock, budget)
    speedups = {}
    for baseline in sorted(race.baselines, key=lambda name: statistics.median(rounds[name])):
        ratios = [theirs / ours for theirs, ours in zip(rounds[baseline], rounds["ours"], strict=True)]
        low, median, high = statistics.quantiles(ratios, method="inclusive")
        speedups[baseline] = Speedup(median, low, high)
    return Result(
        case, {name: statistics.median(each) for name, each in rounds.items()}, speedups, race.nbytes
    )
