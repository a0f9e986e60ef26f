"""Active Dendrites' layer as a careful user writes it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from .selection import k_winners


class DendriticLinear(nn.Module):
    """Dense weights whose gradient is masked, so that Adam leaves the absent ones at zero."""

    mask: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        segments: int,
        context_features: int,
        density: float,
        input_density: float,
        k: int,
    ) -> None:
        super().__init__()
        self.context_features, self.k = context_features, k
        self.register_buffer("mask", (torch.rand(out_features, in_features) < density).float())
        self.weight = _uniform(in_features * density * input_density, out_features, in_features)
        self.weight.data.mul_(self.mask)
        self.bias = _uniform(in_features, out_features)
        self.segments = _uniform(0.1 * context_features, out_features, segments, context_features)
        self.given_gates: Any = None

    def responses(self, context: Tensor) -> Tensor:
        return linear(context, self.segments.flatten(0, 1)).unflatten(-1, self.segments.shape[:2])

    def mask_gradient(self) -> None:
        if self.weight.grad is not None:
            self.weight.grad.mul_(self.mask)

    def forward(self, x: Tensor) -> Tensor:
        return k_winners(linear(x, self.weight, self.bias) * self.given_gates, self.k)


def _uniform(fan_in: float, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-(fan_in**-0.5), fan_in**-0.5))
