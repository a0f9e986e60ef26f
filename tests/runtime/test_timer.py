from itertools import groupby

import pytest
import torch

from sparsecl_kernels.runtime import timer
from sparsecl_kernels.runtime.units import format_bytes, format_seconds


class Clock:
    """Time that passes only inside the contenders."""

    def __init__(self):
        self.now, self.calls = 0.0, []

    def perf_counter(self):
        return self.now

    def contender(self, seconds, first_call=0.0):
        def run():
            self.now += seconds + (0 if run in self.calls else first_call)
            self.calls.append(run)

        return run


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(timer, "time", Clock())
    return timer.time


def test_times_are_for_one_call_and_leave_out_the_warm_up(clock):
    contenders = {"tiny": clock.contender(1e-5, first_call=3), "slow": clock.contender(0.01)}
    rounds = timer.time_contenders(contenders, torch.device("cpu"), budget=0.2)
    assert rounds["tiny"] == pytest.approx([1e-5] * 19)
    assert rounds["slow"] == pytest.approx([0.01] * 19)


def test_contenders_take_turns_for_five_rounds_even_without_a_budget(clock):
    rounds = timer.time_contenders({name: clock.contender(1) for name in "ab"}, torch.device("cpu"), budget=0)
    assert len(rounds["a"]) == len(rounds["b"]) == 5
    assert all(len(list(turn)) == 1 for _, turn in groupby(clock.calls))


@pytest.mark.cuda
def test_the_cuda_clock_sees_device_time():
    small, large = torch.ones(8, device="cuda"), torch.ones(1 << 28, device="cuda")
    rounds = timer.time_contenders({"small": small.neg, "large": large.neg}, small.device, budget=0)
    assert min(rounds["large"]) > 5 * min(rounds["small"])


def test_units():
    assert [format_seconds(each) for each in (2.5e-6, 0.9996e-3, 0.0123, 4321)] == [
        "2.50 us",
        "1.00 ms",
        "12.3 ms",
        "4321 s",
    ]
    assert [format_bytes(each) for each in (0, 999, 123_456, 3e9)] == ["0 B", "999 B", "123 kB", "3.00 GB"]
