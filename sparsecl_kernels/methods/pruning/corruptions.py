"""Inputs that test a model's robustness."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ...runtime.checks import (
    check_batch,
    check_finite,
    check_floating,
    check_fraction,
    check_integer,
    check_real,
    checked_list,
)


def with_pixel_noise(x: Tensor, share: float, value: float) -> Tensor:
    """A copy of `x` `(batch, ...)` with that share of each sample's elements, at random, set to `value`."""
    check_batch("x", x)
    check_fraction("share", share)
    value = check_finite("value", value)
    samples = x.flatten(1)
    order = torch.rand(samples.shape, device=x.device)
    return samples.scatter(1, order.topk(round(share * samples.shape[1])).indices, value).view(x.shape)


@torch.enable_grad()
def pgd(
    model: Callable[[Tensor], Tensor],
    x: Tensor,
    labels: Tensor,
    radius: float,
    *,
    steps: int = 20,
    limits: tuple[float, float] = (0.0, 1.0),
) -> Tensor:
    """Inputs within `radius` of `x` in every element, and within `limits`, that raise the cross-entropy.

    From a random start, it takes signed gradient steps that add up to 2.5 times the radius.

    `x` and the result are `(batch, ...)`, and `labels` is `(batch,)`.
    """
    check_floating("x", x)
    steps = check_integer("steps", steps, 0)
    bounds = [check_real("each of limits", each) for each in checked_list("limits", limits)]
    if check_finite("radius", radius) < 0 or len(bounds) != 2 or not bounds[0] <= bounds[1]:
        raise ValueError(f"radius must be at least 0, and limits (low, high); got {radius} and {limits}")
    low, high = (x.detach() - radius).clamp(*limits), (x.detach() + radius).clamp(*limits)
    attack = low.lerp(high, torch.rand_like(low))
    for _ in range(steps):
        loss = cross_entropy(model(attack.requires_grad_()), labels, reduction="sum")
        direction = torch.autograd.grad(loss, attack)[0].sign()
        attack = attack.detach().add(direction, alpha=2.5 * radius / steps).clamp_(low, high)
    return attack
