"""The int8 products in plain PyTorch. They round as the kernels do, and so find the same integers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv2d, pad, unfold

from ...formats.pattern import entry_rows
from ..convolution.geometry import Geometry
from ..epilogue import finish
from ..products import as_matrix

# From levels `(tokens, in)`, their zero points `(tokens, 1)`, values, crow and col, to sums `(tokens, out)`.
Multiply = Callable[[Tensor, Tensor, Tensor, Tensor | None, Tensor | None], Tensor]


def quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Levels in [0, 255], zero points and steps, all floats, with `x` near `(levels - zeros) * steps`."""
    low, high = pad(x, (0, 1)).aminmax(dim=-1, keepdim=True)
    steps = (high / 256 - low / 256) * (256 / 255)  # the span itself may overflow
    steps = steps.clamp_min(torch.finfo(torch.float32).tiny) + (steps - steps)  # NaN unless it is finite
    inverses = steps.reciprocal()
    zeros = (-low * inverses).round_().nan_to_num_(0)
    return ((x * inverses).round_().nan_to_num_(0) + zeros).clamp_(0, 255), zeros, steps


def dense_integers(values: Tensor, crow: Tensor | None, col: Tensor | None, columns: int) -> Tensor:
    if crow is None or col is None:
        return values
    dense = values.new_zeros(len(crow) - 1, columns)
    return dense.index_put_((entry_rows(crow, len(col)), col.long()), values)


def _exact_dtype(x: Tensor) -> torch.dtype:
    """Apple's GPUs have no float64. In float32, a sum is exact up to 2 ** 24."""
    return torch.float32 if x.is_mps else torch.float64


def _multiply(levels: Tensor, zeros: Tensor, *weight: Any) -> Tensor:
    integers = dense_integers(weight[0], weight[1], weight[2], levels.shape[1]).to(_exact_dtype(levels))
    centred = (levels - zeros).to(integers.dtype)
    return torch.mm(centred, integers.T, out=centred.new_empty(len(levels), len(integers)))


def _widened(x: Tensor) -> Tensor:
    return x if x.dtype is torch.float64 else x.float()


def normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float | None, centered: bool
) -> Tensor:
    if eps is None:
        return x
    if centered:
        x = x - x.mean(-1, keepdim=True)
    x = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    return finish(x if weight is None else x * weight.to(x.dtype), bias, None, 0)


def _product(x: Tensor, layer: tuple[Any, ...], multiply: Multiply) -> Tensor:
    values, crow, col, scales, input_scales, bias = layer
    levels, zeros, steps = quantize(as_matrix(x if input_scales is None else x * input_scales.to(x.dtype)))
    sums = multiply(levels, zeros, values, crow, col).to(x.dtype) * steps * scales.to(x.dtype)
    return finish(sums.reshape(*x.shape[:-1], len(scales)), bias, None, 0)


def int8_linear(x: Tensor, *arguments: Any, multiply: Multiply = _multiply) -> Tensor:
    layer, (activation, residual), before, after = (
        arguments[:6],
        arguments[6:8],
        arguments[8:12],
        arguments[12:],
    )
    sums = _product(normalize(_widened(x), *before), layer, multiply)
    return normalize(finish(sums, None, residual, activation), *after).to(x.dtype).contiguous()


def int8_feed_forward(x: Tensor, *arguments: Any, multiply: Multiply = _multiply) -> Tensor:
    up, down, (activation, gated, residual) = arguments[:6], arguments[6:12], arguments[12:15]
    hidden = _product(normalize(_widened(x), *arguments[15:19]), up, multiply)
    if gated:
        gate, hidden = hidden.tensor_split(2, -1)
        hidden = hidden * finish(gate, None, None, activation)
    else:
        hidden = finish(hidden, None, None, activation)
    sums = finish(_product(hidden, down, multiply), None, residual, 0)
    return normalize(sums, *arguments[19:]).to(x.dtype).contiguous()


def is_pointwise(geometry: Geometry) -> bool:
    """Whether the convolution is a linear product on some of the pixels."""
    return tuple(geometry.kernel) == (1, 1) and not any(geometry.padding) and geometry.groups == 1


def _patch_sums(
    centred: Tensor, zeros: Tensor, weight: Any, geometry: Geometry, multiply: Multiply
) -> Tensor:
    """Channels-last sums, from images of levels less their zero points."""
    kernel, stride, padding, dilation, groups = geometry
    if groups > 1 or not len(centred):
        integers = dense_integers(weight[0], weight[1], weight[2], geometry.columns(centred))
        filters = integers.view(len(integers), -1, *kernel).to(_exact_dtype(centred))
        # A library may convolve by a transform, which is close but not exact.
        return conv2d(centred.to(filters.dtype), filters, None, *geometry[1:]).round().permute(0, 2, 3, 1)
    patches = unfold(centred, *map(tuple, (kernel, dilation, padding, stride))).mT
    zeros = zeros.repeat_interleave(patches.shape[1], 0)
    sums = multiply(as_matrix(patches) + zeros, zeros, *weight)
    return sums.reshape(len(centred), *geometry.output_size(centred.shape), -1)


def int8_convolution(
    x: Tensor,
    values: Tensor,
    crow: Tensor | None,
    col: Tensor | None,
    scales: Tensor,
    bias: Tensor | None,
    activation: int,
    residual: Tensor | None,
    *sizes: Any,
    multiply: Multiply = _multiply,
) -> Tensor:
    geometry, images = Geometry(*sizes), _widened(x)
    if is_pointwise(geometry):
        pixels = images[..., :: geometry.stride[0], :: geometry.stride[1]].permute(0, 2, 3, 1)
        sums = _product(pixels, (values, crow, col, scales, None, None), multiply)
    else:
        levels, zeros, steps = quantize(images.flatten(1))
        sums = _patch_sums((levels - zeros).view(x.shape), zeros, (values, crow, col), geometry, multiply)
        sums = sums.to(images.dtype) * steps[..., None, None] * scales.to(images.dtype)
    out = finish(sums, bias, None if residual is None else residual.permute(0, 2, 3, 1), activation)
    return x.new_empty(out.shape).copy_(out).permute(0, 3, 1, 2)


def int8_gradient(grad: Tensor, shape: list[int]) -> Tensor:
    raise RuntimeError(
        "int8 layers are for inference, and have no gradient. Train the model before quantising it"
    )
