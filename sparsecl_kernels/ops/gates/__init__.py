"""Hard-concrete gates and their expected L0 norm."""

import math
from typing import Any

import torch
from torch import Tensor

from ...runtime.checks import FLOAT_DTYPES, check_device, check_floating, check_real, checked_positive
from ...runtime.op import Op, new_like
from ...runtime.philox import checked_seed, seed_for
from ...runtime.precision import widened
from . import reference

TEMPERATURE = 2 / 3
LIMITS = (-0.1, 1.1)


def hard_concrete(
    log_alpha: Tensor,
    weight: Tensor | None = None,
    *,
    training: bool = True,
    temperature: float = TEMPERATURE,
    limits: tuple[float, float] = LIMITS,
    seed: int | None = None,
) -> Tensor:
    """Gates in [0, 1], in the shape of `log_alpha`, times `weight` (broadcast) when it is given.

    In training a gate is `sigmoid((log_alpha + logistic noise) / temperature)`, stretched to `limits` and
    clipped. At test time it has neither noise nor temperature. The noise follows `torch.manual_seed`; an
    explicit `seed` gives the same noise on every device.

    >>> sk.functional.hard_concrete(torch.tensor([-5.0, 5.0]), training=False)
    tensor([0., 1.])
    """
    check_floating("log_alpha", log_alpha)
    temperature, limits = checked_positive("temperature", temperature), _checked_limits(limits)
    if weight is not None:
        _check_weight(weight, log_alpha)

    seed = None if seed is None else checked_seed(seed)
    key = seed_for(log_alpha, seed) if training else None
    settings = key, temperature if training else 1.0, *limits
    if weight is None or (weight.shape == log_alpha.shape and weight.dtype is log_alpha.dtype):
        return _hard_concrete(log_alpha, weight, *settings)
    return _hard_concrete(log_alpha, None, *settings) * weight


def expected_l0(
    log_alpha: Tensor,
    *,
    temperature: float = TEMPERATURE,
    limits: tuple[float, float] = LIMITS,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The expected number of open gates, a scalar: the sum of P(gate > 0) over `log_alpha`.

    As with `torch.sum`, it is summed in float32 at least and returned in `dtype`, by default the input's.

    >>> round(sk.functional.expected_l0(torch.tensor([-20.0, 20.0, 20.0])).item(), 3)
    2.0
    """
    check_floating("log_alpha", log_alpha)
    temperature, limits = checked_positive("temperature", temperature), _checked_limits(limits)
    if dtype is not None and dtype not in FLOAT_DTYPES:
        raise TypeError(f"dtype must be a floating-point dtype or None; got {dtype}")
    total = _expected_l0(log_alpha, temperature * math.log(limits[1] / -limits[0]))
    return total.to(dtype or log_alpha.dtype)


def _checked_limits(limits: tuple[float, float]) -> tuple[float, float]:
    if isinstance(limits, tuple | list) and len(limits) == 2:
        low, high = check_real("each of limits", limits[0]), check_real("each of limits", limits[1])
        if -math.inf < low < 0 and 1 < high < math.inf:
            return low, high
    raise ValueError(f"limits must be (low, high) with low < 0 and high > 1; got {limits}")


def _check_weight(weight: Tensor, log_alpha: Tensor) -> None:
    check_floating("weight", weight)
    check_device("weight", weight, "log_alpha", log_alpha)
    for ours, theirs in zip(reversed(weight.shape), reversed(log_alpha.shape), strict=False):
        if ours != theirs and ours != 1 and theirs != 1:
            raise ValueError(
                f"weight must broadcast with log_alpha's shape {tuple(log_alpha.shape)}; "
                f"got {tuple(weight.shape)}"
            )


def _save_gates(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.distribution = inputs[3:]


def _gates_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    log_alpha, weight, seed = ctx.saved_tensors
    for_weight = weight is not None and ctx.needs_input_grad[1]
    if torch.is_grad_enabled():  # this gradient may be differentiated in turn
        gate = _hard_concrete(widened(log_alpha), None, seed, *ctx.distribution)
        grads = reference.gradients_from_gate(grad, gate, weight, *ctx.distribution)
    else:
        grads = _hard_concrete_backward(grad, log_alpha, weight, seed, *ctx.distribution, for_weight)
    return grads[0], grads[1] if for_weight else None, None, None, None, None


def _save_l0(ctx: Any, inputs: tuple[Tensor, float], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.shift = inputs[1]


def _l0_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    backward = reference.expected_l0_backward if torch.is_grad_enabled() else _expected_l0_backward
    return backward(ctx.saved_tensors[0], grad, ctx.shift), None


_GATE_ARGUMENTS = "Tensor log_alpha, Tensor? weight, Tensor? seed, float temperature, float low, float high"
_hard_concrete = Op(
    __name__,
    f"hard_concrete({_GATE_ARGUMENTS}) -> Tensor",
    lambda log_alpha, *_: new_like(log_alpha),
    _save_gates,
    _gates_backward,
)
_hard_concrete_backward = Op(
    __name__,
    f"hard_concrete_backward(Tensor grad, {_GATE_ARGUMENTS}, bool for_weight) -> Tensor[]",
    lambda grad, *rest: [new_like(grad) for _ in range(1 + rest[-1])],
)
_expected_l0 = Op(
    __name__,
    "expected_l0(Tensor log_alpha, float shift) -> Tensor",
    lambda log_alpha, shift: widened(log_alpha.new_empty(())),
    _save_l0,
    _l0_backward,
)
_expected_l0_backward = Op(
    __name__,
    "expected_l0_backward(Tensor log_alpha, Tensor grad, float shift) -> Tensor",
    lambda log_alpha, *_: new_like(log_alpha),
)
