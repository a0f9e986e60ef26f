"""RigL and SET on dense weights, as quick as a careful user can make them.

Absent weights are held at zero by masking their gradients, so the forward pass is the bare dense product.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .models import QuickLinear


def largest_indices(scores: Tensor, k: int) -> Tensor:
    """In no order. On a CPU, NumPy's partition is several times quicker than `topk`."""
    if scores.is_cpu and k:
        return torch.from_numpy(np.argpartition(scores.numpy(), -k)[-k:])
    return scores.topk(k, sorted=False).indices


def largest_absent(gradient: Tensor, present: Tensor, k: int) -> Tensor:
    """Flat positions, as `present` holds. It writes over `gradient`."""
    return largest_indices(gradient.flatten().abs_().index_fill_(0, present, -1), k)


def random_absent(size: int, present: Tensor, k: int) -> Tensor:
    return largest_absent(torch.rand(size, device=present.device), present, k)


def on_onednn(model: nn.Sequential) -> nn.Sequential:
    """The same parameters, under the quickest dense product."""
    return nn.Sequential(*(QuickLinear(each) if isinstance(each, nn.Linear) else each for each in model))


class MaskedRewiring:
    """Thins the layers to their densities, and rewires them when `step` is called after the optimiser's."""

    def __init__(
        self,
        layers: Sequence[Any],
        densities: Sequence[float],
        steps: int,
        every: int,
        fraction: float,
        by_gradient: bool,
    ) -> None:
        self.steps, self.every, self.fraction, self.by_gradient = steps, every, fraction, by_gradient
        self.steps_taken = 0
        self.masks: dict[Tensor, Tensor] = {}
        self.positions: dict[Tensor, Tensor] = {}
        self.gradients: dict[Tensor, Tensor] = {}
        for layer, density in zip(layers, densities, strict=True):
            if density < 1:
                weight, size = layer.weight, layer.weight.numel()
                none = torch.arange(0, device=weight.device)
                self._keep(weight, random_absent(size, none, max(round(density * size), 1)))
                weight.detach().mul_(density**-0.5)
                weight.register_post_accumulate_grad_hook(self._mask_gradient)

    @torch.no_grad()
    def step(self, optimizer: torch.optim.Optimizer) -> None:
        self.steps_taken += 1
        share = self.fraction * (1 + math.cos(math.pi * self.steps_taken / self.steps)) / 2
        for weight, positions in self.positions.items() if self._is_due(self.steps_taken) else ():
            count = round(share * len(positions))
            kept = positions[largest_indices(weight.flatten()[positions].abs(), len(positions) - count)]
            grow = (
                partial(largest_absent, self.gradients.pop(weight))
                if self.by_gradient
                else partial(random_absent, weight.numel())
            )
            self._keep(weight, torch.cat([kept, grow(kept, count)]))
            for state in optimizer.state[weight].values():
                if state.shape == weight.shape:
                    state.mul_(self.masks[weight])

    def _is_due(self, step: int) -> bool:
        return step < self.steps and step % self.every == 0

    def _keep(self, weight: Tensor, positions: Tensor) -> None:
        self.positions[weight] = positions
        self.masks[weight] = weight.new_zeros(weight.numel()).index_fill_(0, positions, 1).view_as(weight)
        weight.detach().mul_(self.masks[weight])

    def _mask_gradient(self, weight: Any) -> None:
        if self.by_gradient and self._is_due(self.steps_taken + 1):
            self.gradients[weight] = weight.grad.clone()
        weight.grad.mul_(self.masks[weight])
