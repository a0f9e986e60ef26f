"""An optimiser's step under penalties on the weights. It changes state, so it is no `Op`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..runtime.backend import backend_module
from ..runtime.extension import kernels


class Penalty(NamedTuple):
    """`sum(strength * importance * (weight - anchor)^2 + l1 * |weight|)`.

    Each step also takes the product of the move and the unpenalised gradient from `path`.
    """

    importance: Tensor | None = None
    anchor: Tensor | None = None
    strength: float = 0.0
    l1: float = 0.0
    path: Tensor | None = None


_NONE = Penalty()


@torch.no_grad()
def penalised_step(optimizer: Optimizer, penalties: Mapping[Any, Penalty]) -> None:
    """`optimizer.step()`, as if each parameter's penalty had been part of the loss.

    Plain Adam on the CPU takes one pass over each tensor, and works on the optimiser's own state.
    """
    if not _fits_kernel(optimizer, penalties):
        return _step_in_torch(
            optimizer, {key: each for key, each in penalties.items() if key.grad is not None}
        )
    for group in optimizer.param_groups:
        settings = float(group["lr"]), *map(float, group["betas"]), group["eps"]
        for weight in group["params"]:
            if weight.grad is not None:
                state = optimizer.state[weight]
                moments = state["exp_avg"], state["exp_avg_sq"], float(state["step"].add_(1))
                kernels().penalised_adam(
                    weight, weight.grad, *moments, *settings, *penalties.get(weight, _NONE)
                )
                torch.autograd.graph.increment_version(weight)


def _fits_kernel(optimizer: Optimizer, penalties: Mapping[Any, Penalty]) -> bool:
    """Never at the first step, which is left to the optimiser so that it sets up its state."""
    if type(optimizer) is not torch.optim.Adam:
        return False
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return False
    for group in optimizer.param_groups:
        if group["weight_decay"] or group["amsgrad"] or group["maximize"] or group["differentiable"]:
            return False
        for weight in group["params"]:
            if weight.grad is None:
                continue
            if not optimizer.state.get(weight) or backend_module(weight) != "cpu":
                return False
            importance, anchor, _, _, path = penalties.get(weight, _NONE)
            tensors = weight, weight.grad, optimizer.state[weight]["exp_avg"], importance, anchor, path
            if not all(each is None or _is_plain(each) for each in tensors):
                return False
    return True


def _is_plain(tensor: Tensor) -> bool:
    ordinary = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return ordinary and tensor.dtype is torch.float32 and tensor.is_contiguous()


def _step_in_torch(optimizer: Optimizer, penalties: Mapping[Any, Any]) -> None:
    followed = [
        (weight, each.path, weight.grad.clone(), weight.clone())
        for weight, each in penalties.items()
        if each.path is not None
    ]
    for weight, each in penalties.items():
        if each.importance is not None:
            weight.grad.addcmul_(each.importance, weight - each.anchor, value=2 * each.strength)
        if each.l1:
            weight.grad.add_(weight.sign(), alpha=each.l1)
    optimizer.step()
    for weight, path, grad, before in followed:
        path.addcmul_(grad, before.sub_(weight))
