"""The coordinates in which distillation steps: those of layers whose inputs are standardised.

A pretrained model's activations have large means and a few huge channels. Adam moves all the weights of an
output by about as much, and along such inputs those moves add up to a jump that undoes the fit.
"""

import statistics
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..nn.sparse import SparseLayer
from ..surgery.layers import layout_of, stored, weight_shape
from ..surgery.tree import named_layers, obstacles
from .batches import Batch
from .outputs import widened
from .regression import features_of, is_convolution

_FLOOR = 0.1  # of an input's variance, as a share of the median: a rare input is larger than it looks
_FEWEST_ROWS = 32
_OTHERS = 0.4  # a step of a bias or a norm moves every row of data the same way, so it is shorter


class Standardised:
    """A layer's stored weight in units of its inputs' deviations, and its bias about their means."""

    def __init__(self, layer: Any, mean: Tensor, variance: Tensor, trained: set[Any]) -> None:
        self.weight, self.bias = stored(layer, "weight"), layer.bias if layer.bias in trained else None
        self.outputs, inputs = _places(layer)
        variance = variance + _FLOOR * variance.median() + 1e-6 * variance.max() + 1e-20
        self.means, deviations = mean[inputs], variance.sqrt()[inputs]
        self.units = _size(widened(self.weight.detach()) * deviations) / deviations

    def centre_(self, gradients: dict[Any, Any]) -> None:
        if self.bias is not None:
            gradients[self.weight].addcmul_(gradients[self.bias][self.outputs], self.means, value=-1)

    def restore_(self, moves: dict[Any, Any]) -> None:
        """Turns a step in these coordinates into one of the parameters."""
        move = moves[self.weight].mul_(self.units)
        if self.bias is not None:
            shifts = (move * self.means).sum_to_size(self.outputs.shape)
            moves[self.bias].index_add_(0, self.outputs.flatten(), shifts.flatten(), alpha=-1)


class Coordinates:
    """For a whole model. Biases, norms and whatever else is trained move in units of the usual weight."""

    def __init__(self, model: nn.Module, parameters: list[nn.Parameter], batches: Iterable[Batch]) -> None:
        trained, fixed = set(parameters), obstacles(model)
        layers = [
            each for each in named_layers(model) if each not in fixed and stored(each, "weight") in trained
        ]
        self.layers = [
            Standardised(layer, mean, variance, trained)
            for layer, (mean, variance) in _input_moments(model, layers, batches).items()
        ]
        weights = [each.weight for each in self.layers]
        self.unit = _OTHERS * statistics.median(
            [size for each in weights or parameters if (size := _size(each))] or [1]
        )
        self.others = trained.difference(weights)

    def centre_(self, gradients: dict[Any, Any]) -> None:
        for layer in self.layers:
            layer.centre_(gradients)

    def restore_(self, moves: dict[Any, Any]) -> None:
        for parameter in self.others:
            moves[parameter] *= self.unit
        for layer in self.layers:
            layer.restore_(moves)


def _size(tensor: Tensor) -> float:
    return float(widened(tensor.detach()).square().mean().sqrt().nan_to_num())


def _places(layer: Any) -> tuple[Tensor, Tensor]:
    """The output and the input channel of each stored weight, in shapes that broadcast to theirs."""
    outputs, inputs, *kernel = shape = weight_shape(layer)
    device = stored(layer, "weight").device
    if isinstance(layer, SparseLayer):
        rows, columns = layer.pattern.indices().long()
        columns = columns // torch.Size(kernel).numel()
    else:
        rows, columns = (torch.arange(size, device=device) for size in shape[:2])
        rows, columns = rows.view(-1, 1, *[1] * len(kernel)), columns.view(1, -1, *[1] * len(kernel))
    if is_convolution(layer):
        columns = columns + rows // (outputs // layer.groups) * inputs
    return (rows.T, columns.T) if layout_of(layer).transposed else (rows, columns)


@torch.no_grad()
def _input_moments(
    model: nn.Module, layers: list[nn.Module], batches: Iterable[Batch]
) -> dict[nn.Module, tuple[Tensor, Tensor]]:
    """The mean and variance of each input channel, for the layers that see enough rows to tell."""
    sums: dict[nn.Module, Tensor] = {}

    def add(batch: Batch, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        x = features_of(layer, batch, next(iter((*args, *kwargs.values())))).cpu().double()
        sums[layer] = sums.get(layer, 0) + torch.stack(
            [torch.full_like(x.sum(0), len(x)), x.sum(0), x.square().sum(0)]
        )

    for batch in batches:
        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(partial(add, batch), with_kwargs=True))
            batch.through(model)
    moments = {}
    for layer, (count, total, squares) in sums.items():
        mean, like = total / count, widened(stored(layer, "weight").detach().flatten()[:0])
        variance = (squares / count - mean.square()).clamp_min(0)
        if count[0] >= _FEWEST_ROWS and variance.max() > 0:
            moments[layer] = mean.to(like), variance.to(like)
    return moments
