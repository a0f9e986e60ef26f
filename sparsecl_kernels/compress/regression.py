"""A layer as a least-squares problem: its weight as a matrix, and its inputs as rows of data."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, linear, unfold

from ..formats.bit_mask import BitMask
from ..nn.convolution_1d import as_images, as_planar
from ..ops.convolution.geometry import padded, padding_sides
from ..surgery.layers import effective_weight, weight_shape
from .batches import Batch
from .outputs import widened
from .solver import Moments

_ELEMENTS_A_CHUNK = 1 << 21


@dataclass(frozen=True)
class Fit:
    """A layer's mask, the values of the weights that it keeps, and its new bias, if it gets one."""

    mask: BitMask
    values: Tensor
    bias: Tensor | None

    def weight(self) -> Tensor:
        mask = self.mask.to_bool()
        return self.values.new_zeros(mask.shape).masked_scatter_(mask, self.values)


def grouped_weight(layer: Any) -> Tensor:
    """`(groups, outputs, inputs)`, in at least float32."""
    groups = layer.groups if is_convolution(layer) else 1
    return widened(effective_weight(layer)).flatten(1).unflatten(0, (groups, -1)).contiguous()


def is_convolution(layer: nn.Module) -> bool:
    return len(weight_shape(layer)) > 2


def output_with(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """What `layer` would return if it had this weight, `(out, in, ...)`, and this bias."""
    if not is_convolution(layer):
        return linear(x, weight, bias)
    planar = as_planar(layer)
    images, padding = _padded(planar, as_images(layer, x))
    out = conv2d(
        images, as_images(layer, weight), bias, planar.stride, padding, planar.dilation, planar.groups
    )
    return out if planar is layer else out.squeeze(-2)


def features_of(layer: nn.Module, batch: Batch, activation: Tensor) -> Tensor:
    """A layer's input or output as `(positions, features)`, without padding."""
    if is_convolution(layer):
        return widened(as_images(layer, activation).movedim(-3, -1).flatten(0, -2))
    return widened(batch.rows(activation))


def observe(moments: Moments, layer: Any, batch: Batch, x: Tensor, target: Tensor) -> None:
    """Adds that `layer` should turn `x` into `target`."""
    for inputs, targets in _columns(layer, batch, x, target):
        if layer.bias is not None and not moments.centred:
            targets = targets - layer.bias.view(len(targets), -1, 1)
        moments.add(inputs, targets)


def _columns(layer: Any, batch: Batch, x: Tensor, target: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """`(groups, features, rows)` of both, in pieces: a convolution's patches are many times its input."""
    rows = max(256, _ELEMENTS_A_CHUNK // max(weight_shape(layer)[:2]))
    if not is_convolution(layer):
        pieces = (features_of(layer, batch, each).split(rows) for each in (x, target))
        for inputs, targets in zip(*pieces, strict=True):
            yield inputs.T[None], targets.T[None]
        return
    x, target, layer = as_images(layer, x), as_images(layer, target), as_planar(layer)
    x, target = (each.reshape(-1, *each.shape[-3:]) for each in (x, target))
    images = max(1, rows // (target.shape[2] * target.shape[3] * layer.kernel_size[0] * layer.kernel_size[1]))
    for inputs, targets in zip(x.split(images), target.split(images), strict=True):
        inputs, padding = _padded(layer, widened(inputs))
        patches = unfold(inputs, layer.kernel_size, layer.dilation, padding, layer.stride)
        yield _by_group(patches, layer.groups), _by_group(widened(targets), layer.groups)


def _by_group(images: Tensor, groups: int) -> Tensor:
    return images.transpose(0, 1).flatten(1).unflatten(0, (groups, -1))


def _padded(layer: Any, x: Tensor) -> tuple[Tensor, tuple[int, int]]:
    before, after = padding_sides(layer.padding, layer.kernel_size, layer.stride, layer.dilation)
    if layer.padding_mode == "zeros" and before == after:
        return x, before
    return padded(x, before, after, layer.padding_mode.replace("zeros", "constant")), (0, 0)


class NormMoments:
    """The mean and variance of each channel that a batch norm is given, in the pruned and the dense model."""

    def __init__(self, norm: Any) -> None:
        self.norm = norm
        self.sums = torch.zeros(2, 3, norm.num_features, dtype=torch.float64)

    def add(self, pruned: Tensor, dense: Tensor) -> None:
        for sums, x in zip(self.sums, (pruned, dense), strict=True):
            if count := x.numel() // x.shape[1]:
                spread = torch.var_mean(widened(x), [0, *range(2, x.dim())], correction=0)
                variance, mean = (each.cpu().double() for each in spread)
                sums += count * torch.stack([torch.ones_like(mean), mean, variance + mean.square()])

    def statistics(self) -> tuple[Tensor, Tensor]:
        """The running mean and variance under which the norm's outputs have the dense model's.

        The data's own statistics would bring their sampling noise, which cancels in this ratio.
        """
        norm = self.norm
        means, squares = (self.sums[:, 1:] / self.sums[:, :1].clamp_min(1)).unbind(1)
        variances = (squares - means.square()).clamp_min(0) + norm.eps
        # A channel that has lost nearly all its signal would only have its error amplified.
        ratio = (variances[0] / variances[1]).clamp(0.25, 4)
        mean, variance = norm.running_mean.cpu().double(), norm.running_var.cpu().double()
        mean = means[0] - (means[1] - mean) * ratio.sqrt()
        variance = ((variance + norm.eps) * ratio - norm.eps).clamp_min(0)
        return mean.to(norm.running_mean), variance.to(norm.running_var)
