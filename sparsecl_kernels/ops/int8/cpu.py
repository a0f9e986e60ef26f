"""The int8 products on the C++ kernels, which work in float32.

Each `bind_` function takes its op's arguments, and gives the op as a function of an `x` and a residual with
the same shapes.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...runtime.buffers import allocator, recycled_empty
from ...runtime.extension import Kernels, has_amx, int8_kernels
from ...runtime.plans import plan_for
from ...runtime.torch_compat import int8_matmul, tree_map_only
from ..convolution.geometry import Geometry
from . import reference
from .library import library_weight
from .reference import int8_gradient as int8_gradient

Launch = Callable[[Tensor, Tensor | None], Tensor]
_NO_NORM = None, None, None, False


def _pack_dense(values: Tensor, extension: Kernels, *sizes: int) -> object:
    return extension.int8_plan(values.contiguous().view(torch.uint8), None, None, *sizes)


def _pack_sparse(values: Tensor, crow: Tensor, col: Tensor, extension: Kernels, *sizes: int) -> object:
    indices = crow.long().contiguous(), col.int().contiguous()
    return extension.int8_plan(values.contiguous().view(torch.uint8), *indices, *sizes)


def _plan(values: Tensor, crow: Tensor | None, col: Tensor | None, *sizes: int) -> object:
    """`sizes` are the rows, then the channels, taps, run and groups of `Patch` in csrc/int8/plan.h."""
    if crow is None or col is None:
        return plan_for((values,), _pack_dense, int8_kernels(), *sizes)
    return plan_for((values, crow, col), _pack_sparse, int8_kernels(), *sizes)


def _floats(tensor: Tensor | None) -> Tensor | None:
    if tensor is None:
        return None
    return (tensor if tensor.dtype is torch.float32 else tensor.float()).contiguous()


def _layer(
    columns: int, values: Tensor, crow: Any, col: Any, scales: Tensor, *vectors: Any
) -> tuple[Any, ...]:
    return _plan(values, crow, col, scales.numel(), columns, 1, 1, 1), scales, *vectors


def _norm(weight: Tensor | None, bias: Tensor | None, eps: float | None, centered: bool) -> tuple[Any, ...]:
    return (0, None, None, 0.0) if eps is None else (1 + centered, weight, bias, eps)


def _launch(
    kernel: Callable[..., None], shape: tuple[int, ...], *settings: Any, in_place: bool = False
) -> Launch:
    """It copies no tensor beforehand, and so sees every later write to a scale or a bias."""
    converts = any(isinstance(each, Tensor) and _floats(each) is not each for each in settings)
    allocate = allocator(shape)

    def launch(x: Tensor, residual: Tensor | None) -> Tensor:
        residual = _floats(residual)
        out = residual if in_place and residual is not None else allocate()
        given = tree_map_only(Tensor, _floats, settings) if converts else settings
        kernel(_floats(x), residual, out, *given)
        return out if x.dtype is torch.float32 else out.to(x.dtype)

    return launch


def _suits_amx(x: Tensor, values: Tensor, rows: int) -> bool:
    """AMX has eight times the dense peak of VNNI, and Intel's cores shuffle at a quarter of Zen 5's rate."""
    columns = x.shape[-1]
    return x.numel() >= 128 * columns and values.numel() >= 0.15 * rows * columns and has_amx()


def _on_library(x: Tensor, values: Tensor, crow: Any, col: Any, *rest: Any) -> Launch:
    """A linear product whose sums torch makes. The arguments are the op's."""
    scales, input_scales, bias, activation, _, *norms = rest
    *leading, columns = x.shape
    rows, samples = scales.numel(), math.prod(leading)
    quantize: Callable[..., None] = int8_kernels().int8_quantize
    dequantize: Callable[..., None] = int8_kernels().int8_dequantize
    integers, row_sums = library_weight(values, crow, col, columns)

    def kernel(x: Tensor, residual: Tensor | None, out: Tensor, *settings: Any) -> None:
        levels = recycled_empty(samples, columns, dtype=torch.uint8)
        sums = recycled_empty(samples, rows, dtype=torch.int32)
        grids = x.new_empty(samples, dtype=torch.int32), x.new_empty(samples)
        quantize(x, *settings[:5], levels, *grids)
        int8_matmul(levels.view(torch.int8), integers[:rows, :columns].T, out=sums)
        dequantize(sums, *grids, row_sums, residual, *settings[5:], out)

    settings = input_scales, *_norm(*norms[:4]), scales, bias, activation, *_norm(*norms[4:])
    return _launch(kernel, (*leading, rows), *settings)


def _in_torch(op: Callable[..., Tensor], arguments: tuple[Any, ...], place: int) -> Launch:
    """For an op whose residual is at that place among its `arguments`."""
    return lambda x, residual: op(x, *arguments[:place], residual, *arguments[place + 1 :])


def bind_linear(x: Tensor, *arguments: Any) -> Launch:
    *leading, columns = x.shape
    if not (columns and (rows := arguments[3].numel())):
        return _in_torch(reference.int8_linear, arguments, 7)
    if _suits_amx(x, arguments[0], rows):
        return _on_library(x, *arguments)
    settings = (
        *_layer(columns, *arguments[:6]),
        arguments[6],
        *_norm(*arguments[8:12]),
        *_norm(*arguments[12:]),
    )
    return _launch(int8_kernels().int8_linear, (*leading, rows), *settings)


def bind_feed_forward(x: Tensor, *arguments: Any) -> Launch:
    *leading, columns = x.shape
    activation, gated = arguments[12:14]
    hidden, rows = arguments[3].numel() // (1 + gated), arguments[9].numel()
    if not (columns and hidden and rows):
        return _in_torch(reference.int8_feed_forward, arguments, 14)
    if not gated and _suits_amx(x, arguments[0], hidden):
        first = bind_linear(x, *arguments[:6], activation, None, *arguments[15:19], *_NO_NORM)
        between = torch.empty(*leading, hidden, device="meta")
        second = bind_linear(between, *arguments[6:12], 0, None, *_NO_NORM, *arguments[19:])
        return lambda x, residual: second(first(x.float(), None), residual).to(x.dtype)
    layers = *_layer(columns, *arguments[:6]), *_layer(hidden, *arguments[6:12])
    settings = *layers, activation, gated, *_norm(*arguments[15:19]), *_norm(*arguments[19:])
    return _launch(int8_kernels().int8_feed_forward, (*leading, rows), *settings)


def bind_convolution(x: Tensor, *arguments: Any, in_place: bool = False) -> Launch:
    values, crow, col, scales, bias, activation, _, *sizes = arguments
    kernel, stride, padding, dilation, groups = geometry = Geometry(*sizes)
    (images, channels, *sides), rows = x.shape, scales.numel()
    run = kernel[1] if dilation[1] == 1 else 1
    plan = _plan(values, crow, col, rows, channels, kernel[0] * kernel[1], run, groups)
    axes = zip(sides, kernel, stride, padding, dilation, strict=True)
    shape = images, *geometry.output_size(x.shape), rows
    launch = _launch(
        int8_kernels().int8_convolution, shape, plan, scales, bias, activation, *axes, in_place=in_place
    )

    def channels_last(x: Tensor, residual: Tensor | None) -> Tensor:
        residual = None if residual is None else residual.permute(0, 2, 3, 1)
        return launch(x.permute(0, 2, 3, 1), residual).permute(0, 3, 1, 2)

    return channels_last


def int8_linear(x: Tensor, *arguments: Any) -> Tensor:
    return bind_linear(x, *arguments)(x, arguments[7])


def int8_feed_forward(x: Tensor, *arguments: Any) -> Tensor:
    return bind_feed_forward(x, *arguments)(x, arguments[14])


def int8_convolution(x: Tensor, *arguments: Any) -> Tensor:
    return bind_convolution(x, *arguments)(x, arguments[6])
