"""CLNP's network as a careful user writes it: the whole perceptron, under masks."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.torch_compat import foreach_mul_


class MaskedPerceptron(nn.Module):
    """Runs a copy of `layers`, with ReLUs between, in which only `units` speak.

    With `own` units it trains, and `trainable` has a float mask for each of its parameters.
    """

    def __init__(
        self, layers: Sequence[Any], units: Sequence[Tensor], own: Sequence[Tensor] | None = None
    ) -> None:
        super().__init__()
        self.layers: Any = nn.ModuleList(layers if own is None else copy.deepcopy(layers))
        self.units = [each.to(layers[0].weight) for each in units]
        self.trainable: list[Tensor] = []
        if own is not None:
            rows = [*(each.to(layers[0].weight) for each in own), torch.ones_like(layers[-1].bias)]
            columns = [torch.ones_like(layers[0].weight[0]), *self.units]
            for row, column in zip(rows, columns, strict=True):
                self.trainable += [row[:, None] * column, row]

    def activities(self, x: Tensor) -> list[Tensor]:
        found = [x.flatten(1)]
        for layer, units in zip(self.layers, self.units, strict=False):
            found.append(layer(found[-1]).relu_() * units)
        return found[1:]

    def forward(self, x: Tensor) -> Tensor:
        return self.layers[-1](self.activities(x)[-1])

    @torch.no_grad()
    def step(self, optimizer: torch.optim.Optimizer, l1: Sequence[float]) -> None:
        """A new Adam without weight decay never moves a weight whose gradient is always zero."""
        for layer, strength in zip(self.layers, l1, strict=True):
            if strength:
                layer.weight.grad.add_(layer.weight.sign(), alpha=strength)
        foreach_mul_([each.grad for each in self.layers.parameters()], self.trainable)
        optimizer.step()

    @torch.no_grad()
    def copy_to(self, layers: Sequence[Any], shared_output: bool) -> None:
        """The trained units, with zeros for their interference weights."""
        masks = zip(self.trainable[::2], self.trainable[1::2], strict=True)
        for layer, trained, (weights, rows) in zip(layers, self.layers, masks, strict=True):
            replaced = weights if shared_output and layer is layers[-1] else rows[:, None]
            layer.weight.copy_(torch.where(replaced.bool(), trained.weight * weights, layer.weight))
            layer.bias.copy_(torch.where(rows.bool(), trained.bias, layer.bias))
