"""Heads that learn classes from a stream, in one pass over frozen features."""

import math
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from torch.optim.adam import adam

from ...formats.winners import Winners
from ...nn.winners import WinnersLinear
from ...runtime.checks import check_choice, checked_positive
from ...runtime.precision import sparing
from ...surgery.calling import evaluating
from ..batches import Batches, Data, accuracy
from .unrolling import Features, Head, couplings, dense, one_hot, trajectory_errors, weight_of

HEADS = "adam", "sgd", "mean"
_BATCH_SIZE = 128
# Far below Adam's eps, so it moves no weight. Smaller ones would make subnormal moments, which are slow.
_LEAST_PROBABILITY = 1e-15
_ADAM: dict[str, Any] = {
    "beta1": 0.9,
    "beta2": 0.999,
    "eps": 1e-8,
    "weight_decay": 0.0,
    "amsgrad": False,
    "maximize": False,
}


class OnlineHead(nn.Module, ABC):
    """Maps features to `(batch, classes)` scores through `layer`."""

    def __init__(self, layer: Head) -> None:
        super().__init__()
        self.layer = layer.requires_grad_(False)

    def forward(self, features: Features) -> Tensor:
        return self.layer(features)

    @abstractmethod
    def observe(self, features: Features, labels: Tensor) -> None:
        """Learns from each example in turn."""


class AdamHead(OnlineHead):
    """The papers' head: Kaiming-normal weights, and a step of Adam on each example."""

    steps: Tensor
    weight_moments: Tensor
    bias_moments: Tensor

    def __init__(self, layer: Head, lr: float) -> None:
        super().__init__(layer)
        self.lr = lr
        layer.weight.normal_(0, (2 / layer.in_features) ** 0.5)
        self.register_buffer("steps", torch.zeros(2, device=layer.weight.device))
        self.register_buffer("weight_moments", layer.weight.new_zeros(2, *layer.weight.shape))
        self.register_buffer("bias_moments", layer.weight.new_zeros(2, layer.out_features))

    def observe(self, features: Features, labels: Tensor) -> None:
        layer, gradient = self.layer, torch.empty_like(self.layer.weight)
        means, squares = map(list, zip(self.weight_moments, self.bias_moments, strict=True))
        parameters, steps = list[Tensor](layer.parameters()), list(self.steps)
        targets = one_hot(labels, self.bias_moments)
        for example, row, target in zip(_examples(features), dense(features), targets, strict=True):
            error = layer(example).softmax(0).clamp_min_(_LEAST_PROBABILITY) - target
            torch.outer(*((row, error) if isinstance(layer, WinnersLinear) else (error, row)), out=gradient)
            adam(parameters, [gradient, error], means, squares, [], steps, fused=True, lr=self.lr, **_ADAM)

    def _apply(self, fn: Any, recurse: bool = True) -> "AdamHead":
        """In bfloat16 the count of steps would stop at 256."""
        return super()._apply(sparing(fn, lambda each: each is self.steps), recurse)


class SGDHead(OnlineHead):
    """The rule of the inner loop, from zero weights. A batch's steps are written to the weight at once."""

    def __init__(self, layer: Head, lr: float) -> None:
        super().__init__(layer)
        self.lr = lr

    def observe(self, features: Features, labels: Tensor) -> None:
        layer, rows = self.layer, dense(features)
        errors = trajectory_errors(layer(features), couplings(layer, rows, rows, self.lr), labels)
        weight_of(layer).addmm_(rows.T, errors, alpha=-self.lr)
        layer.get_parameter("bias").sub_(errors.sum(0), alpha=self.lr)


class MeanHead(OnlineHead):
    """The class whose mean direction is nearest in angle. The order of the examples does not matter."""

    sums: Tensor

    def __init__(self, layer: Head) -> None:
        super().__init__(layer)
        self.register_buffer("sums", layer.weight.new_zeros(layer.out_features, layer.in_features))
        layer.get_parameter("bias").fill_(-math.inf)  # until the class is seen

    def observe(self, features: Features, labels: Tensor) -> None:
        self.sums.index_add_(0, labels, normalize(dense(features)))
        weight_of(self.layer).T[labels] = normalize(self.sums[labels])
        self.layer.get_parameter("bias").index_fill_(0, labels, 0)


def _cast(features: Features, dtype: torch.dtype) -> Features:
    if isinstance(features, Winners):
        return Winners(features.values.to(dtype), features.indices, features.width)
    return features.to(dtype)


def _examples(features: Features) -> list[Features]:
    if isinstance(features, Winners):
        return [Winners(*row, features.width) for row in zip(features.values, features.indices, strict=True)]
    return list(features)


def new_head(like: Head, classes: int, kind: str, lr: float | None) -> OnlineHead:
    """For the features that `like` reads."""
    check_choice("head", kind, HEADS)
    lr = checked_positive("lr", 1e-3 if lr is None else lr)
    make = WinnersLinear if isinstance(like, WinnersLinear) else nn.Linear
    layer = make(like.in_features, classes, device=like.weight.device, dtype=like.weight.dtype)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return MeanHead(layer) if kind == "mean" else (AdamHead if kind == "adam" else SGDHead)(layer, lr)


class OnlineClassifier(nn.Module):
    """An encoder that stays as it is, and one head over all classes. The state dict resumes it."""

    def __init__(self, encoder: nn.Module, head: OnlineHead) -> None:
        super().__init__()
        self.encoder, self.head = encoder, head

    def forward(self, x: Tensor) -> Tensor:
        """Scores `(batch, classes)`."""
        with evaluating(self.encoder):
            return self.head(self.encoder(x))

    @torch.no_grad()
    def learn(self, data: Data) -> None:
        """One pass, a step an example. A `Dataset` is shuffled; a `DataLoader` or list keeps its order."""
        classes, weight = self.head.layer.out_features, self.head.layer.weight
        with evaluating(self.encoder):
            for x, y in self._batches(data):
                if y.shape != x.shape[:1] or y.is_floating_point() or ((y < 0) | (y >= classes)).any():
                    raise ValueError(f"each example needs an integer label below {classes}; got {y!r:.80}")
                features = self.encoder(x)
                with torch.autocast(weight.device.type, enabled=False):  # it would round the steps away
                    self.head.observe(_cast(features, weight.dtype), y.long())

    def accuracy(self, data: Data) -> float:
        """The share of `data` whose largest score is its label."""
        return accuracy(self, self._batches(data))

    def _batches(self, data: Data) -> Batches:
        return Batches(data, _BATCH_SIZE, self.head.layer.weight.device)
