"""Hard-concrete gates (Louizos, Welling and Kingma, 2018) in plain PyTorch."""

import torch
from torch import Tensor

from ...runtime.philox import uniform
from ...runtime.precision import widened


def _gate(log_alpha: Tensor, seed: Tensor | None, temperature: float, low: float, high: float) -> Tensor:
    logit = widened(log_alpha).contiguous()
    if seed is not None:
        logit = logit + uniform(seed, logit.numel()).view(logit.shape).to(logit.dtype).logit()
    return (torch.sigmoid(logit / temperature) * (high - low) + low).clamp(0, 1)


def gradients_from_gate(
    grad: Tensor, gate: Tensor, weight: Tensor | None, temperature: float, low: float, high: float
) -> tuple[Tensor, Tensor]:
    """For `log_alpha` and `weight`. The sigmoid can be read back from a gate wherever it is not clipped."""
    slope = (gate - low) * (high - gate) / ((high - low) * temperature)
    slope = slope.masked_fill((gate == 0) | (gate == 1), 0)
    return (slope if weight is None else slope * weight) * grad, gate * grad


def hard_concrete(
    log_alpha: Tensor, weight: Tensor | None, seed: Tensor | None, temperature: float, low: float, high: float
) -> Tensor:
    gate = _gate(log_alpha, seed, temperature, low, high)
    return (gate if weight is None else gate * weight).to(log_alpha.dtype).contiguous()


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
    gate = _gate(log_alpha, seed, temperature, low, high)
    grads = gradients_from_gate(grad, gate, weight, temperature, low, high)
    return [each.to(log_alpha.dtype).contiguous() for each in grads[: 1 + for_weight]]


def expected_l0(log_alpha: Tensor, shift: float) -> Tensor:
    return torch.sigmoid(widened(log_alpha) + shift).sum()


def expected_l0_backward(log_alpha: Tensor, grad: Tensor, shift: float) -> Tensor:
    logit = widened(log_alpha) + shift
    return (torch.sigmoid(logit) * torch.sigmoid(-logit) * grad).to(log_alpha.dtype).contiguous()
