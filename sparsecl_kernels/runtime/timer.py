"""The one timer: warms up, interleaves the contenders and keeps every round."""

import time
from collections.abc import Callable, Mapping

import torch

Contender = Callable[[], object]

_WARM_UP_ROUNDS = 2
_FEWEST_ROUNDS = 5
_MOST_ROUNDS = 200
_SHORTEST_CPU_SAMPLE = 1e-3
_BALLAST_READS = 8


def time_contenders(
    contenders: Mapping[str, Contender], device: torch.device, budget: float = 1.0
) -> dict[str, list[float]]:
    """Seconds a call, for each contender in each round. Rounds go on for about `budget` seconds."""
    for _ in range(_WARM_UP_ROUNDS):
        for run in contenders.values():
            run()
    clock = _cuda_clock if device.type == "cuda" else _cpu_clock
    clocks = {name: clock(run, device) for name, run in contenders.items()}
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    deadline = time.perf_counter() + budget
    for done in range(_MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        for name, sample in clocks.items():
            seconds[name].append(sample())
    return seconds


def _cpu_clock(run: Contender, device: torch.device) -> Callable[[], float]:
    def sample(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            run()
        return (time.perf_counter() - start) / calls

    calls = max(1, round(_SHORTEST_CPU_SAMPLE / sample(1)))
    return lambda: sample(calls)


def _cuda_clock(run: Contender, device: torch.device) -> Callable[[], float]:
    """Device time from a cold cache.

    Reading a large buffer first evicts the inputs. It is read for as long as the host may need to queue the
    call, which earlier layers would hide in a model.
    """
    ballast = torch.zeros(16 * torch.cuda.get_device_properties(device).L2_cache_size // 4, device=device)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def sample() -> float:
        with torch.cuda.device(device):
            for _ in range(_BALLAST_READS):
                ballast.sum()
            start.record()
            run()
            end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    return sample
