"""Hard-concrete gates on the C++ kernels."""

import torch
from torch import Tensor

from ...runtime.extension import kernels
from ...runtime.op import contiguous, new_like, without_repeats


def hard_concrete(
    log_alpha: Tensor, weight: Tensor | None, seed: Tensor | None, temperature: float, low: float, high: float
) -> Tensor:
    out = new_like(log_alpha)
    kernels().hard_concrete(log_alpha.contiguous(), contiguous(weight), seed, temperature, low, high, out)
    return out


def hard_concrete_backward(
    grad: Tensor,
    log_alpha: Tensor,
    weight: Tensor | None,
    seed: Tensor | None,
    temperature: float,
    low: float,
    high: float,
    for_weight: bool,
) -> list[Tensor]:
    grads = [new_like(log_alpha) for _ in range(1 + for_weight)]
    inputs = without_repeats(grad), log_alpha.contiguous(), contiguous(weight), seed
    kernels().hard_concrete_backward(
        *inputs, temperature, low, high, grads[0], grads[1] if for_weight else None
    )
    return grads


def expected_l0(log_alpha: Tensor, shift: float) -> Tensor:
    total = kernels().expected_l0(log_alpha.contiguous(), shift)
    return log_alpha.new_full((), total, dtype=torch.float32)


def expected_l0_backward(log_alpha: Tensor, grad: Tensor, shift: float) -> Tensor:
    out = new_like(log_alpha)
    kernels().expected_l0_backward(grad.item(), log_alpha.contiguous(), shift, out)
    return out
