"""Hard-concrete gates against eager and compiled PyTorch."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ...baselines import gates as plain
from ...ops.gates import hard_concrete
from ...runtime.backend import use_backend
from ..case import Case, Race, assert_matches

_EAGER_NOISE = "compiled, eager noise"
_BASELINES = "eager", "compiled", _EAGER_NOISE


def gates_race(count: int, backward: bool, device: torch.device) -> Race:
    inputs = [torch.randn(count, device=device, requires_grad=backward) for _ in range(2)]
    grad = torch.randn(count, device=device)

    def step(gate: Callable[..., Tensor]) -> object:
        out = gate(*inputs)
        return (out, *torch.autograd.grad(out, inputs, grad)) if backward else out

    def check() -> None:
        # The baselines draw other noise, so the answer comes from the reference, under the same seed.
        seeded = partial(hard_concrete, seed=1)
        with use_backend("reference"):
            expected = step(seeded)
        assert_matches(step(seeded), expected)

    compiled = torch.compile(plain.hard_concrete, dynamic=False)
    baselines = {"eager": partial(step, plain.hard_concrete), "compiled": partial(step, compiled)}
    if device.type == "cpu":  # where the compiler's generator can be slower than torch's own
        with_eager_noise = torch.compile(
            plain.hard_concrete, dynamic=False, options={"fallback_random": True}
        )
        baselines[_EAGER_NOISE] = partial(step, with_eager_noise)
    return Race(partial(step, hard_concrete), baselines, check)


CASES = [
    Case("gates", "4M gates", partial(gates_race, 4 << 20, False)),
    Case("gates", "4M gates, with backward", partial(gates_race, 4 << 20, True)),
]
