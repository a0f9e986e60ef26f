"""The empirical Fisher of a perceptron as a careful user writes it: a product of squares for each layer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy


def second_moment(
    model: nn.Sequential, batches: Sequence[tuple[Tensor, Tensor]], product: Callable[..., Any]
) -> list[Tensor]:
    """In the order of the parameters. `product` does what `linear` does."""
    totals: list[Tensor] = []
    for x, y in batches:
        inputs, outputs = [], []
        for module in model:
            if isinstance(module, nn.Linear):
                inputs.append(x.detach())
                outputs.append(x := product(x, module.weight, module.bias))
            else:
                x = module(x)
        sums: list[Tensor] = []
        deltas = torch.autograd.grad(cross_entropy(x, y, reduction="sum"), outputs)
        for each, delta in zip(inputs, map(torch.square, deltas), strict=True):
            sums += product(delta.T, each.square().T, None), delta.sum(0)
        totals = [total.add_(each) for total, each in zip(totals, sums, strict=True)] if totals else sums
    return [total.div_(sum(len(y) for _, y in batches)) for total in totals]
