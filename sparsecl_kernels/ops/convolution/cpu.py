"""Convolutions on the C++ kernels, or on torch's own where those are faster."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...runtime.extension import Kernels, kernels
from ...runtime.op import contiguous
from ...runtime.plans import plan_for
from ..dense.blocked import blocked_outer, blocked_product
from ..masked import cpu as masked
from ..sparse import cpu as sparse
from ..sparse.costs import BLOCKED
from ..sparse.costs import Kernel as LinearKernel
from .costs import DENSE, DEPTHWISE, PANELS, Route, convolution
from .geometry import Geometry, in_format, strides_of
from .layout import Layout, contiguous_weight, flat, layout_of
from .reference import dense_convolution, dense_gradients, present

Gradients = tuple[Any, Any, Any]  # of the input, the weights and the bias: None unless wanted


def sparse_convolution(
    x: Tensor, values: Tensor, bias: Tensor | None, crow: Tensor, col: Tensor, *sizes: Any
) -> Tensor:
    layout = layout_of(x, crow.numel() - 1, sizes)
    route = convolution.choose(kernels(), torch.get_num_threads(), x.dtype, layout, col.numel(), False, False)
    if route is not DENSE:
        return _convolve(route, layout, x, values.contiguous(), bias, crow, col)
    weight = _rebuilt(layout, sparse.bitmap_of(crow, col, layout.columns), values.contiguous(), True)
    return dense_convolution(x, weight, bias, layout.geometry)


def sparse_convolution_backward(
    grad: Tensor, x: Tensor, values: Tensor, crow: Tensor, col: Tensor, wanted: Sequence[bool], *sizes: Any
) -> list[Tensor]:
    layout, values = layout_of(x, crow.numel() - 1, sizes), values.contiguous()
    route = convolution.choose(kernels(), torch.get_num_threads(), x.dtype, layout, col.numel(), True, False)
    if route is not DENSE:
        return present(_differentiate(route, layout, grad, x, values, crow, col, wanted))
    bitmap = sparse.bitmap_of(crow, col, layout.columns)
    weight = _rebuilt(layout, bitmap, values, True)
    grad_x, grad_weight, grad_bias = _dense_gradients(layout, grad, x, weight, wanted)
    grad_values = None if grad_weight is None else sparse.compressed(bitmap, grad_weight)
    return present((grad_x, grad_values, grad_bias))


def masked_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, words: Tensor, straight_through: bool, *sizes: Any
) -> Tensor:
    layout, weight = layout_of(x, weight.shape[0], sizes), contiguous_weight(weight)
    bitmap = masked.bitmap_of(words, layout.rows, layout.columns)
    route = convolution.choose(kernels(), torch.get_num_threads(), x.dtype, layout, bitmap.nnz, False, True)
    if route is DENSE:
        return dense_convolution(x, _rebuilt(layout, bitmap, weight, False), bias, layout.geometry)
    entries = masked.Entries(words, bitmap, layout.rows, layout.columns)
    return _convolve(route, layout, x, entries.gather(weight), bias, *entries.indices)


def masked_convolution_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    words: Tensor,
    straight_through: bool,
    wanted: Sequence[bool],
    *sizes: Any,
) -> list[Tensor]:
    layout, weight = layout_of(x, weight.shape[0], sizes), contiguous_weight(weight)
    bitmap = masked.bitmap_of(words, layout.rows, layout.columns)
    route = convolution.choose(kernels(), torch.get_num_threads(), x.dtype, layout, bitmap.nnz, True, True)
    for_x, for_weight, for_bias = wanted
    if route is DENSE:
        grads = _dense_gradients(layout, grad, x, _rebuilt(layout, bitmap, weight, False), wanted)
        if for_weight and not straight_through:
            kernels().apply_mask(grads[1], words.contiguous(), grads[1])
        return present(grads)
    entries = masked.Entries(words, bitmap, layout.rows, layout.columns)
    sparsely = for_x, for_weight and not straight_through, for_bias
    grad_x, grad_weight, grad_bias = _differentiate(
        route, layout, grad, x, entries.gather(weight), *entries.indices, sparsely
    )
    if sparsely[1]:
        grad_weight = entries.scatter(grad_weight, x.new_empty(layout.weight_shape))
    elif for_weight:
        grad_weight = _dense_gradients(layout, grad, x, weight, (False, True, False))[1]
    return present((grad_x, grad_weight, grad_bias))


def _rebuilt(layout: Layout, bitmap: Any, weights: Tensor, packed: bool) -> Tensor:
    """The dense weight, in the input's format: torch is slow to turn it."""
    extension, (rows, channels, height, width) = kernels(), layout.weight_shape
    turned = layout.channels_last and channels > 1 and layout.taps > 1
    weight = (
        weights.new_empty(rows, height, width, channels)
        if turned
        else weights.new_empty(*layout.weight_shape)
    )
    extension.expand_strip(bitmap, weights, packed, 0, rows, 0, layout.columns, weight)
    if not turned:
        return weight
    extension.transpose_each(weight, channels, layout.taps, weight)
    return weight.permute(0, 3, 1, 2)


def _dense_gradients(
    layout: Layout, grad: Tensor, x: Tensor, weight: Tensor, wanted: Sequence[bool]
) -> Gradients:
    grad_x, grad_weight, grad_bias = dense_gradients(grad, x, weight, layout.geometry, wanted)
    return (
        None if grad_x is None else in_format(grad_x, layout.channels_last),
        None if grad_weight is None else in_format(contiguous_weight(grad_weight), False),
        grad_bias,
    )


def _convolve(
    route: Route, layout: Layout, x: Tensor, values: Tensor, bias: Tensor | None, crow: Tensor, col: Tensor
) -> Tensor:
    out, last = x.new_empty_strided(layout.out_shape, layout.out_strides), layout.channels_last
    if route is BLOCKED:
        weight = sparse.scatter_values(values, crow, col, layout.columns)
        blocked_product(flat(x, last).view(-1, layout.columns), weight, bias, False, out=flat(out, last))
        return out
    if isinstance(route, LinearKernel):
        operands = flat(x, last), values, contiguous(bias), flat(out, last)
        sparse.multiply(route, crow, col, layout.columns, layout.pixels, *operands)
        return out
    reads_last = last and (route is DEPTHWISE or layout.interleaves(layout.channels))
    planner, crow, col = _planned(layout, crow, col)
    inputs = flat(x, reads_last), layout.sizes, reads_last or layout.is_one_pixel, values.float()
    bias = None if bias is None else bias.float().contiguous()
    outputs = flat(out, last), last or layout.pixels == layout.batch
    if route is DEPTHWISE:
        kernels().depthwise_convolution(planner, crow, col, *inputs, bias, *outputs)
    else:
        kernels().convolution_forward(planner, crow, col, *inputs, bias, *outputs)
    return out


def _differentiate(
    route: Route,
    layout: Layout,
    grad: Tensor,
    x: Tensor,
    values: Tensor,
    crow: Tensor,
    col: Tensor,
    wanted: Sequence[bool],
) -> Gradients:
    for_x, for_values, for_bias = wanted
    reads_last = route is not PANELS or (layout.channels_last and layout.interleaves(layout.channels))
    grad_last = route is not PANELS or (grad.stride(1) == 1 and layout.interleaves(layout.rows))
    dtype = torch.float32 if route is PANELS else x.dtype  # neighbouring tiles add to the same pixels
    grad_x = x.new_empty_strided(x.shape, strides_of(x.shape, reads_last), dtype=dtype) if for_x else None
    grad_values = torch.empty_like(values, dtype=dtype) if for_values else None
    grad, x = flat(grad, grad_last), flat(x, reads_last)
    sums = None if grad_x is None else flat(grad_x, reads_last)
    if route is BLOCKED:
        rows = grad.view(-1, layout.rows)
        if for_x:
            blocked_product(
                rows, sparse.scatter_values(values, crow, col, layout.columns), None, True, out=sums
            )
        if for_values:
            grad_values = sparse.gather_values(blocked_outer(rows, x.view(-1, layout.columns)), crow, col)
    elif isinstance(route, LinearKernel):
        if for_x or for_values:
            sizes = layout.columns, layout.pixels
            sparse.multiply_back(route, crow, col, *sizes, grad, values, None, sums, x, grad_values)
    elif route is PANELS:
        planner, crow, col = _planned(layout, crow, col)
        inputs = x, layout.sizes, reads_last or layout.is_one_pixel, values.float()
        kernels().convolution_backward(planner, crow, col, *inputs, grad, grad_last, sums, grad_values)
    else:
        operands = *_planned(layout, crow, col), x, layout.sizes, values.float(), grad, sums, grad_values
        kernels().depthwise_gradients(*operands)

    grad_bias = x.new_empty(layout.rows) if for_bias else None
    if for_bias:
        kernels().sum_channels(grad, 1 if grad_last else layout.out_shape[2] * layout.out_shape[3], grad_bias)
    if dtype is not x.dtype:
        grad_x, grad_values = (None if each is None else each.to(x.dtype) for each in (grad_x, grad_values))
    return None if grad_x is None else in_format(grad_x, layout.channels_last), grad_values, grad_bias


def _planned(layout: Layout, crow: Tensor, col: Tensor) -> tuple[Any, Tensor, Tensor]:
    """The extension's object for a pattern and a geometry, which makes and keeps plans, and the indices."""
    planner = plan_for((crow, col), _new_planner, kernels(), layout.weight_shape, layout.geometry)
    return planner, crow.contiguous(), col.contiguous()


def _new_planner(
    crow: Tensor, col: Tensor, extension: Kernels, weight_shape: Sequence[int], geometry: Geometry
) -> Any:
    rows, channels, _, _ = weight_shape
    return extension.convolution_planner(rows // geometry.groups, channels, col.numel(), *geometry)
