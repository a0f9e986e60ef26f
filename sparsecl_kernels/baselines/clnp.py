"""A task of CLNP as a careful user writes it: narrow copies of the frozen units and of those that train."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

Product = Callable[[Tensor, Tensor, Tensor], Tensor]


class NarrowPerceptron:
    """`old` and `own` have a bool for each unit of each hidden layer. `product` does what `linear` does."""

    def __init__(
        self, layers: Sequence[Any], old: Sequence[Tensor], own: Sequence[Tensor], product: Product
    ) -> None:
        self.product = product
        self.frozen: list[list[Tensor]] = []
        self.free: list[list[nn.Parameter]] = []
        old_inputs = inputs = torch.arange(layers[0].in_features)
        outputs = torch.ones(layers[-1].out_features, dtype=torch.bool)
        for layer, frozen, free in zip(layers, [*old, ~outputs], [*own, outputs], strict=True):
            weight, bias = layer.weight.detach(), layer.bias.detach()
            self.frozen.append([weight[frozen][:, old_inputs], bias[frozen]])
            self.free.append([nn.Parameter(weight[free][:, inputs]), nn.Parameter(bias[free])])
            old_inputs, inputs = frozen.nonzero()[:, 0], torch.cat([frozen.nonzero(), free.nonzero()])[:, 0]

    def parameters(self) -> list[nn.Parameter]:
        return [each for layer in self.free for each in layer]

    def __call__(self, x: Tensor) -> Tensor:
        old = x
        for frozen, free in zip(self.frozen, self.free[:-1], strict=False):
            x = self.product(x, *free).relu()
            if len(frozen[0]):
                x = torch.cat([old := self.product(old, *frozen).relu_(), x], 1)
        return self.product(x, *self.free[-1])

    @torch.no_grad()
    def step(self, optimizer: torch.optim.Optimizer, l1: float) -> None:
        for weight, _ in self.free:
            weight.grad.add_(weight.sign(), alpha=l1)  # type: ignore[union-attr]
        optimizer.step()
