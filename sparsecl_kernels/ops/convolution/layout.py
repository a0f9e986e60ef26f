"""The sizes and memory formats of a call on the CPU, worked out once."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ...runtime.extension import kernels
from .geometry import Geometry, is_channels_last, strides_of

_FEWEST_INTERLEAVED = 8  # channels of a group that are worth transposing inside the kernels


class Layout:
    """A batch of `shape` under a weight with `rows` output channels."""

    def __init__(self, shape: Sequence[int], channels_last: bool, rows: int, *sizes: Any) -> None:
        self.geometry = geometry = Geometry(*sizes)
        self.batch, self.channels, self.height, self.width = shape
        self.sizes = self.batch, self.height, self.width
        self.is_one_pixel = self.height == self.width == 1  # and so channels-last, whatever its strides
        self.rows, self.channels_last = rows, channels_last
        self.weight_shape = rows, self.channels // geometry.groups, *geometry.kernel
        self.taps = geometry.kernel[0] * geometry.kernel[1]
        self.columns = self.weight_shape[1] * self.taps
        self.out_shape = self.batch, rows, *geometry.output_size(shape)
        self.out_strides = strides_of(self.out_shape, channels_last)
        self.pixels = self.batch * self.out_shape[2] * self.out_shape[3]
        # Of the kind that has kernels of its own.
        self.is_depthwise = rows == geometry.groups == self.channels > 1 and geometry.stride[1] <= 2
        pointwise = geometry[:3] == ((1, 1), (1, 1), (0, 0)) and geometry.groups == 1
        self.is_linear = pointwise and (channels_last or self.is_one_pixel)

    def __repr__(self) -> str:
        images = f"{self.batch}x{self.channels}x{self.height}x{self.width}"
        return f"{images} to {self.rows} channels, {self.geometry}" + ", channels-last" * self.channels_last

    def interleaves(self, channels: int) -> bool:
        """Whether the panels are better filled from channels-last images, given some."""
        return channels >= _FEWEST_INTERLEAVED * self.geometry.groups


_layout = lru_cache(maxsize=4096)(Layout)


def layout_of(x: Tensor, rows: int, sizes: Sequence[Any]) -> Layout:
    if type(sizes[0]) is list:  # as the dispatcher hands them over
        sizes = *map(tuple, sizes[:-1]), sizes[-1]
    return _layout(x.shape, is_channels_last(x), rows, *sizes)


def flat(images: Tensor, channels_last: bool) -> Tensor:
    """A contiguous tensor in that format. It is a view if the images have the format and no gaps."""
    return (images.permute(0, 2, 3, 1) if channels_last else images).contiguous()


def contiguous_weight(weight: Tensor) -> Tensor:
    """`weight.contiguous()`, which is slow for a channels-last one."""
    if weight.is_contiguous() or not weight.is_contiguous(memory_format=torch.channels_last):
        return weight.contiguous()
    rows, channels, height, width = weight.shape
    out = weight.new_empty(rows, channels, height, width)
    kernels().transpose_each(flat(weight, True), height * width, channels, out)
    return out
