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

    def output_size(self, x: Tensor, axis: int) -> int:
        reach = self.dilation[axis] * (self.kernel[axis] - 1)
        return (x.shape[axis - 2] + 2 * self.padding[axis] - reach - 1) // self.stride[axis] + 1

    def columns(self, x: Tensor) -> int:
        """Of the weight, seen as a matrix."""
        return x.shape[1] // self.groups * self.kernel[0] * self.kernel[1]


def pair(name: str, value: Any, low: int) -> Pair:
    sides = value if isinstance(value, tuple | list) else (value,)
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


def memory_format(x: Tensor) -> torch.memory_format:
    """Outputs and the gradient of `x` are channels-last if `x` is."""
    channels_last = x.dim() == 4 and not x.is_contiguous() and x.stride(1) < x.stride(3)
    return torch.channels_last if channels_last else torch.contiguous_format


def new_output(x: Tensor, channels: int, geometry: Geometry) -> Tensor:
    shape = x.shape[0], channels, geometry.output_size(x, 0), geometry.output_size(x, 1)
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=memory_format(x))


def in_format_of(x: Tensor, tensor: Tensor) -> Tensor:
    """`tensor` with exactly the strides of a new one in the format of `x`, dimensions of size 1 included."""
    tensor = tensor.contiguous(memory_format=memory_format(x))
    strides = torch.empty(tensor.shape, device="meta", memory_format=memory_format(x)).stride()
    return tensor if tensor.stride() == strides else tensor.as_strided(tensor.shape, strides).detach()
