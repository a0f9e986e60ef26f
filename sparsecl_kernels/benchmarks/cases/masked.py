"""A training step of `MaskedLinear` against multiplying the weight by a float mask."""

from collections.abc import Callable
from functools import partial
from itertools import cycle

import torch
from torch import Tensor

from ...baselines import sparse as plain
from ...nn.masked import MaskedLinear
from ..case import Case, Race


def training_race(
    features: tuple[int, int], batch: int, density: float, changing: bool, device: torch.device
) -> Race:
    """A changing mask reaches our layer as bools, and the baseline as floats, which is its faster form."""
    layer = MaskedLinear(*features, device=device)
    assert layer.bias is not None
    weight, bias = layer.weight_orig, layer.bias
    x = torch.randn(batch, layer.in_features, device=device, requires_grad=True)
    grad = torch.randn(batch, layer.out_features, device=device)
    masks = [torch.rand_like(weight) < density for _ in range(1 + changing)]
    bools, floats = cycle(masks), cycle([mask.float() for mask in masks])
    layer.set_mask(masks[0])

    def ours() -> Tensor:
        if changing:
            layer.set_mask(next(bools))
        return layer(x)

    def step(forward: Callable[[], Tensor]) -> tuple[Tensor, ...]:
        out = forward()
        return out, *torch.autograd.grad(out, (x, weight, bias), grad)

    baselines = {"weight * mask": partial(step, lambda: plain.masked_linear(x, weight, next(floats), bias))}
    return Race(partial(step, ours), baselines).with_onednn("weight * mask", device)


CASES = [
    Case(
        "masked",
        f"4096->4096, batch 256, density {density}, with backward" + ", a new mask every step" * changing,
        partial(training_race, (4096, 4096), 256, density, changing),
        quick=not changing,
    )
    for density, changing in [(0.1, False), (0.1, True), (0.5, True), (0.9, True)]
]
