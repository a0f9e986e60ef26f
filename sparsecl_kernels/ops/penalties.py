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
_MOMENTS: dict[type, str] = {torch.optim.Adam: "exp_avg", torch.optim.SGD: "momentum_buffer"}
_VARIANTS = "weight_decay", "amsgrad", "maximize", "differentiable", "dampening", "nesterov"


@torch.no_grad()
def penalised_step(optimizer: Optimizer, penalties: Mapping[Any, Penalty]) -> None:
    """`optimizer.step()`, as if each parameter's penalty had been part of the loss.

    Plain Adam, and SGD with momentum, take one pass over each CPU tensor, and keep their own state.
    """
    stepped = [
        (group, each) for group in optimizer.param_groups for each in group["params"] if each.grad is not None
    ]
    if not _fits_kernel(optimizer, stepped, penalties):
        return _step_in_torch(optimizer, {each: penalties[each] for _, each in stepped if each in penalties})
    for group, weight in stepped:
        state, operands = optimizer.state[weight], (weight, weight.grad, *penalties.get(weight, _NONE))
        if type(optimizer) is torch.optim.Adam:
            moments = state["exp_avg"], state["exp_avg_sq"], state["step"].add_(1)
            beta1, beta2 = group["betas"]
            kernels().penalised_adam(*operands, *moments, group["lr"], beta1, beta2, group["eps"])
        else:
            kernels().penalised_sgd(*operands, state["momentum_buffer"], group["lr"], group["momentum"])
        torch.autograd.graph.increment_version(weight)


def _fits_kernel(
    optimizer: Optimizer, stepped: list[tuple[Any, Any]], penalties: Mapping[Any, Penalty]
) -> bool:
    """Never at the first step, which is left to the optimiser so that it sets up its state."""
    moment = _MOMENTS.get(type(optimizer))
    if moment is None or optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return False
    if any(group.get(name) for group in optimizer.param_groups for name in _VARIANTS):
        return False
    for _, weight in stepped:
        state = optimizer.state.get(weight, {}).get(moment)
        if state is None or backend_module(weight) != "cpu":
            return False
        importance, anchor, _, _, path = penalties.get(weight, _NONE)
        if not all(
            each is None or _is_plain(each) for each in (weight, weight.grad, state, importance, anchor, path)
        ):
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
