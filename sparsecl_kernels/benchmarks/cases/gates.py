"""Hard-concrete gates against eager and compiled PyTorch."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ...baselines import gates as baseline
from ...ops.gates import hard_concrete
from ...runtime.backend import use_backend
from ..case import Case, Race, assert_matches


def gates_race(count: int, backward: bool, device: torch.device) -> Race:
    inputs = [torch.randn(count, device=device, requires_grad=backward) for _ in range(2)]
    grad = torch.randn(count, device=device)

    def step(gate: Callable[..., Tensor]) -> object:
        out = gate(*inputs)
        return (out, *torch.autograd.grad(out, inputs, grad)) if backward else out

    def check() -> None:
        # The rivals draw other noise, so the answer comes from the reference, under the same seed.
        seeded = partial(hard_concrete, seed=1)
        with use_backend("reference"):
            expected = step(seeded)
        assert_matches(step(seeded), expected)

    compiled = torch.compile(baseline.hard_concrete, dynamic=False)
    rivals = {"eager": partial(step, baseline.hard_concrete), "compiled": partial(step, compiled)}
    return Race(partial(step, hard_concrete), rivals, check)


CASES = [
    Case("gates", "4M gates", partial(gates_race, 4 << 20, False), {"eager": 8, "compiled": 8}),
    Case("gates", "4M gates, with backward", partial(gates_race, 4 << 20, True), {"eager": 5, "compiled": 5}),
]
