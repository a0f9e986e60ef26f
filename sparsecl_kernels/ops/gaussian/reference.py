"""Bayes by Backprop's weight sample (Blundell et al., 2015) in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ...runtime.op import new_like
from ...runtime.philox import normal
from ...runtime.precision import widened, working_dtype

_FAR = 40  # beyond it softplus is rho, or exp(rho), even in float64


def _noise(seed: Tensor, mu: Tensor) -> Tensor:
    return normal(seed, mu.numel(), working_dtype(mu)).view(mu.shape)


def _log_sigma(rho: Tensor) -> Tensor:
    """Finite where sigma itself underflows."""
    return softplus(rho.clamp(min=-_FAR), threshold=_FAR).log() + (rho + _FAR).clamp(max=0)


def _components(weight: Tensor, mixture: list[float]) -> tuple[Tensor, Tensor]:
    half_square = weight.square() / 2
    return mixture[0] - mixture[1] * half_square, mixture[2] - mixture[3] * half_square


def gaussian_sample(
    mu: Tensor, rho: Tensor, seed: Tensor, mixture: list[float] | None
) -> tuple[Tensor, Tensor]:
    noise, rho = _noise(seed, mu), widened(rho)
    weight = mu + softplus(rho, threshold=_FAR) * noise
    divergence = weight.new_zeros(())
    if mixture is not None:
        log_posterior = -_log_sigma(rho) - noise.square() / 2
        divergence = (log_posterior - torch.logaddexp(*_components(weight, mixture))).sum()
    return weight.to(mu.dtype).contiguous(), divergence


def gradients_from_noise(
    grad: Tensor,
    grad_divergence: Tensor | None,
    mu: Tensor,
    rho: Tensor,
    noise: Tensor,
    mixture: list[float] | None,
) -> tuple[Tensor, Tensor]:
    """For `mu` and `rho`, widened."""
    grad, rho = widened(grad), widened(rho)
    if grad_divergence is None or mixture is None:
        return grad, grad * noise * rho.sigmoid()
    weight = mu + softplus(rho, threshold=_FAR) * noise
    first, second = _components(weight, mixture)
    precision = (first - second).sigmoid() * mixture[1] + (second - first).sigmoid() * mixture[3]
    grad = grad + grad_divergence * precision * weight
    bounded = rho.clamp(min=-_FAR)
    log_sigma_slope = bounded.sigmoid() / softplus(bounded, threshold=_FAR)
    return grad, grad * noise * rho.sigmoid() - grad_divergence * log_sigma_slope


def gaussian_sample_backward(
    grad: Tensor,
    grad_divergence: Tensor | None,
    mu: Tensor,
    rho: Tensor,
    seed: Tensor,
    mixture: list[float] | None,
) -> tuple[Tensor, ...]:
    grads = gradients_from_noise(grad, grad_divergence, mu, rho, _noise(seed, mu), mixture)
    return tuple(new_like(mu).copy_(each) for each in grads)
