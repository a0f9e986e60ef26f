"""A convolution's sizes and memory format."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...runtime.checks import check_integer

Pair = tuple[int, int]


class Geometry(NamedTuple):
    """The last arguments of every convolution op. Padding is with zeros, and the same on both sides."""

    kernel: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int

    def output_size(self, shape: Sequence[int]) -> Pair:
        """The height and width, for images of `shape`."""
        kernel, stride, padding, dilation, _ = self
        return (
            (shape[-2] + 2 * padding[0] - dilation[0] * (kernel[0] - 1) - 1) // stride[0] + 1,
            (shape[-1] + 2 * padding[1] - dilation[1] * (kernel[1] - 1) - 1) // stride[1] + 1,
        )

    def columns(self, x: Tensor) -> int:
        """Of the weight, seen as a matrix."""
        return x.shape[1] // self.groups * self.kernel[0] * self.kernel[1]


def pair(name: str, value: Any, low: int) -> Pair:
    sides = value if isinstance(value, (tuple, list)) else (value, value)
    if len(sides) == 2:
        height, width = sides
        if type(height) is int and type(width) is int and height >= low and width >= low:
            return height, width
    if len(sides) not in (1, 2):
        raise ValueError(f"{name} must be an integer or (height, width); got {value}")
    return check_integer(name, sides[0], low), check_integer(name, sides[-1], low)


def padding_sides(padding: Any, kernel: Pair, stride: Pair, dilation: Pair) -> tuple[Pair, Pair]:
    """Before and after, for the height and the width."""
    if not isinstance(padding, str):
        return (both := pair("padding", padding, 0)), both
    if padding == "valid":
        return (0, 0), (0, 0)
    if padding != "same":
        raise ValueError(f'padding must be "same", "valid" or integers; got {padding!r}')
    if stride != (1, 1):
        raise ValueError(f'padding="same" needs a stride of 1; got {stride}')
    height, width = dilation[0] * (kernel[0] - 1), dilation[1] * (kernel[1] - 1)
    return (height // 2, width // 2), (height - height // 2, width - width // 2)


def padded(x: Tensor, before: Pair, after: Pair, mode: str = "constant") -> Tensor:
    """In the memory format of `x`, which circular padding would lose."""
    out = pad(x, (before[1], after[1], before[0], after[0]), mode)
    return out.contiguous(memory_format=memory_format(x))


def is_channels_last(x: Tensor) -> bool:
    """Outputs and the gradient of `x` are channels-last if `x` is."""
    return not x.is_contiguous() and x.dim() == 4 and x.stride(1) < x.stride(3)


def memory_format(x: Tensor) -> torch.memory_format:
    return torch.channels_last if is_channels_last(x) else torch.contiguous_format


def new_output(x: Tensor, channels: int, geometry: Geometry) -> Tensor:
    shape = x.shape[0], channels, *geometry.output_size(x.shape)
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=memory_format(x))


def strides_of(shape: Sequence[int], channels_last: bool) -> tuple[int, ...]:
    """Those of a new tensor."""
    _, channels, height, width = shape
    size = channels * height * width
    return (size, 1, width * channels, channels) if channels_last else (size, height * width, width, 1)


def in_format(tensor: Tensor, channels_last: bool) -> Tensor:
    """`tensor` with exactly the strides of a new one in that format, dimensions of size 1 included."""
    strides = strides_of(tensor.shape, channels_last)
    if tensor.stride() == strides:
        return tensor
    tensor = tensor.contiguous(
        memory_format=torch.channels_last if channels_last else torch.contiguous_format
    )
    return tensor.as_strided(tensor.shape, strides).detach()
