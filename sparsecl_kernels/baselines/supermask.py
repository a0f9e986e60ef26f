"""Supermasks as a careful user writes them: float masks, and a straight-through threshold."""

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ..runtime.precision import widened


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, scores: Tensor, least: Tensor | float) -> Tensor:
        ctx.save_for_backward(weight)
        # Comparing into floats is vectorised, and several times faster than `where` on a bool mask.
        return torch.ge(scores, least, out=torch.empty_like(weight)).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        return None, grad * ctx.saved_tensors[0], None


def supermask(weight: Tensor, scores: Tensor, density: float | None = None) -> Tensor:
    """With a density, edge-popup's rule: the largest absolute scores."""
    if density is None:
        return _StraightThrough.apply(weight, scores, 0.0)
    ranked = scores.abs()
    flat, kept = ranked.detach().flatten(), round(density * ranked.numel())
    if flat.is_cuda:  # where `kthvalue` runs on one block
        return _StraightThrough.apply(weight, ranked, flat.topk(kept, sorted=False).values.min())
    place = len(flat) - kept  # NumPy's partition is vectorised, and `kthvalue` is not
    return _StraightThrough.apply(weight, ranked, float(np.partition(widened(flat).numpy(), place)[place]))


def superpose(weight: Tensor, masks: Tensor, alpha: Tensor) -> Tensor:
    """`masks` is one float matrix, `(tasks, weights)`."""
    return weight * (alpha @ masks).view_as(weight)


def superpose_by_broadcast(weight: Tensor, masks: Tensor, alpha: Tensor) -> Tensor:
    """The form in which the method was published."""
    return weight * (alpha[:, None] * masks).sum(0).view_as(weight)


class SupermaskLinear(nn.Module):
    """A mask over a copy of `weight`."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, weight: Tensor, bias: Tensor | None = None, density: float | None = None) -> None:
        super().__init__()
        self.density = density
        self.register_buffer("weight", weight.detach().clone())
        self.register_buffer("bias", None if bias is None else bias.detach().clone())
        self.scores = nn.Parameter(torch.empty_like(weight))
        self.reset_scores()

    @classmethod
    def signed(cls, inputs: int, outputs: int, density: float | None = None) -> "SupermaskLinear":
        return cls((torch.randint(2, (outputs, inputs)) * 2 - 1) * math.sqrt(2 / inputs), density=density)

    def reset_scores(self) -> None:
        bound = self.weight.shape[1] ** -0.5
        nn.init.uniform_(self.scores, -bound, bound)

    def masked_weight(self) -> Tensor:
        return supermask(self.weight, self.scores, self.density)

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.masked_weight(), self.bias)


class Piggyback(nn.Module):
    """Over a ReLU perceptron's layers: a bool mask a hidden layer and a head, for each task."""

    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        super().__init__()
        self.hidden: Any = nn.ModuleList(SupermaskLinear(layer.weight, layer.bias) for layer in layers[:-1])
        self.head, self.tasks = layers[-1], nn.ModuleList()
        self._first_head = {name: value.clone() for name, value in self.head.state_dict().items()}

    def begin_task(self) -> None:
        self.head.load_state_dict(self._first_head)
        for layer in self.hidden:
            nn.init.uniform_(layer.scores, 0, 0.01)

    def abandon_task(self) -> None:
        """The next task overwrites it."""

    def task_state(self) -> dict[str, Tensor]:
        masks = {f"mask{depth}": layer.scores >= 0 for depth, layer in enumerate(self.hidden)}
        return masks | {name: value.clone() for name, value in self.head.state_dict().items()}

    def add_task(self, state: dict[str, Tensor]) -> None:
        self.tasks.append(nn.Module())
        for name, value in state.items():
            self.tasks[-1].register_buffer(name, value.to(self.head.weight.device))

    def forward(self, x: Tensor, task: int | None = None) -> Tensor:
        x, kept = x.flatten(1), cast(Any, self.head if task is None else self.tasks[task])
        for depth, layer in enumerate(self.hidden):
            weight = layer.masked_weight() if task is None else layer.weight * kept.get_buffer(f"mask{depth}")
            x = linear(x, weight, layer.bias).relu_()
        return linear(x, kept.weight, kept.bias)
