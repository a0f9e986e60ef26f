"""An optimiser's step under penalties on the weights."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer


class Penalty(NamedTuple):
    """`sum(strength * importance * (weight - anchor)^2 + l1 * |weight|)`.

    Each step also takes the product of the move and the unpenalised gradient from `path`.
    """

    importance: Tensor | None = None
    anchor: Tensor | None = None
    strength: float = 0.0
    l1: float = 0.0
    path: Tensor | None = None


@torch.no_grad()
def penalised_step(optimizer: Optimizer, penalties: Mapping[Any, Penalty]) -> None:
    """`optimizer.step()`, as if each parameter's penalty had been part of the loss."""
    stepped = [each for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
    penalties = {each: penalties[each] for each in stepped if each in penalties}
    followed = [
        (weight, each.path, weight.grad.clone(), weight.clone())
        for weight, each in penalties.items()
        if each.path is not None
    ]
    for weight, each in penalties.items():
        if each.importance is not None and each.anchor is not None:
            weight.grad.addcmul_(each.importance, weight - each.anchor, value=2 * each.strength)
        if each.l1:
            weight.grad.add_(weight.sign(), alpha=each.l1)
    optimizer.step()
    for weight, path, grad, before in followed:
        path.addcmul_(grad, before.sub_(weight))
