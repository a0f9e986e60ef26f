"""Gaussian weight samples on the C++ kernels."""

import torch
from torch import Tensor

from ...runtime.extension import kernels
from ...runtime.op import new_like


def gaussian_sample(
    mu: Tensor, rho: Tensor, seed: Tensor, mixture: list[float] | None
) -> tuple[Tensor, Tensor]:
    out = new_like(mu)
    divergence = kernels().gaussian_sample(mu.contiguous(), rho.contiguous(), seed, mixture or [], out)
    return out, mu.new_full((), divergence, dtype=torch.float32)


def gaussian_sample_backward(
    grad: Tensor,
    grad_divergence: Tensor | None,
    mu: Tensor,
    rho: Tensor,
    seed: Tensor,
    mixture: list[float] | None,
) -> tuple[Tensor, Tensor]:
    grads = new_like(mu), new_like(mu)
    inputs = grad.contiguous(), grad_divergence, mu.contiguous(), rho.contiguous(), seed
    kernels().gaussian_sample_backward(*inputs, mixture or [], *grads)
    return grads
