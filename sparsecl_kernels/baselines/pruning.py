"""The pruning methods as a careful user writes them: dense weights, and masks of their shape."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ..runtime.torch_compat import foreach_mul
from . import gates, selection


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, mask: Tensor) -> Tensor:
        return weight * mask

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class Masked(nn.Module):
    """A linear or convolutional layer under a float mask, which multiplies faster than a bool one."""

    mask: Tensor

    def __init__(self, layer: Any, straight_through: bool = False) -> None:
        super().__init__()
        self.layer, self.straight_through = layer, straight_through
        self.register_buffer("mask", torch.ones_like(layer.weight))

    def masked_weight(self) -> Tensor:
        weight = self.layer.weight
        return _StraightThrough.apply(weight, self.mask) if self.straight_through else weight * self.mask

    def forward(self, x: Tensor) -> Tensor:
        product = self.layer._conv_forward if isinstance(self.layer, nn.Conv2d) else linear
        return product(x, self.masked_weight(), self.layer.bias)

    def to_dense(self) -> nn.Module:
        self.layer.weight.detach().mul_(self.mask)
        return self.layer


def mask_layers(model: nn.Module, straight_through: bool = False) -> list[Masked]:
    if not any(isinstance(layer, Masked) for layer in model.modules()):
        for name, layer in list(model.named_modules()):
            if isinstance(layer, nn.Linear | nn.Conv2d):
                model.set_submodule(name, Masked(layer, straight_through))
    return [layer for layer in model.modules() if isinstance(layer, Masked)]


@torch.no_grad()
def keep_largest(layers: Sequence[Masked], scores: Sequence[Tensor], density: float) -> None:
    sizes = torch.cat([each.flatten() for each in scores]).abs_()
    largest = selection.partitioned_topk_mask if sizes.is_cpu else selection.topk_mask
    kept = largest(sizes, round(density * len(sizes)))
    for layer, mask in zip(layers, kept.split([each.numel() for each in scores]), strict=True):
        layer.mask.copy_(mask.view(layer.mask.shape))


def snip(model: nn.Module, density: float, loss: Tensor) -> list[Masked]:
    layers = mask_layers(model)
    weights = [each.layer.weight for each in layers]
    keep_largest(layers, foreach_mul(torch.autograd.grad(loss, weights), weights), density)
    return layers


@torch.no_grad()
def repair_isometry(layers: Sequence[Masked], steps: int, lr: float = 0.1) -> None:
    for each in layers:
        weight, mask = each.layer.weight.mul_(each.mask).flatten(1), each.mask.flatten(1)
        for step in range(steps):
            error = weight @ weight.T
            error.diagonal().sub_(1)
            weight.addcmul_(error.div_(error.norm()) @ weight, mask, value=-2 * lr * (1 - step / steps))


class L0Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int, gates: str, droprate_init: float) -> None:
        super().__init__(inputs, outputs)
        nn.init.kaiming_normal_(self.weight)
        nn.init.zeros_(self.bias)
        self.by_weight = gates == "weight"
        noise = torch.randn(self.weight.shape if self.by_weight else (inputs,))
        self.log_alpha = nn.Parameter(math.log(1 / droprate_init - 1) + 0.01 * noise)

    def forward(self, x: Tensor) -> Tensor:
        if self.by_weight:
            return linear(x, gates.hard_concrete(self.log_alpha, self.weight), self.bias)
        return linear(gates.hard_concrete(self.log_alpha, x), self.weight, self.bias)

    def expected_l0(self) -> Tensor:
        open_gates = torch.sigmoid(self.log_alpha + math.log(11) / 1.5).sum()
        return open_gates if self.by_weight else open_gates * self.out_features

    def to_dense(self) -> nn.Linear:
        dense = nn.Linear(self.in_features, self.out_features, device="meta")
        dense.weight = nn.Parameter(self.weight * (self.log_alpha.sigmoid() * 1.2 - 0.1).clamp(0, 1))
        dense.bias = self.bias
        return dense


def l0_penalty(model: nn.Sequential, strengths: Sequence[float]) -> Tensor:
    counts = torch.stack([layer.expected_l0() for layer in model if isinstance(layer, L0Linear)])
    return counts @ counts.new_tensor(strengths)


@torch.no_grad()
def clamp_gates(model: nn.Sequential) -> None:
    for layer in model:
        if isinstance(layer, L0Linear):
            layer.log_alpha.clamp_(-math.log(100), math.log(100))


class KWinners(selection.KWinners):
    """With a boost strength that is saved."""

    def __init__(self, units: int, percent_on: float, boost_strength: float) -> None:
        super().__init__(units, percent_on)
        del self.boost_strength
        self.register_buffer("boost_strength", torch.tensor(boost_strength))


class KWTA(nn.Module):
    def __init__(self, density: float) -> None:
        super().__init__()
        self.density = density

    def forward(self, x: Tensor) -> Tensor:
        return selection.k_winners(x.flatten(1), max(1, int(self.density * x[0].numel()))).view(x.shape)
