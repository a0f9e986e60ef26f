"""Convolutions on the C++ kernels, or on torch's own where those are faster."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ...runtime.extension import kernels
from ...runtime.plans import plan_for
from ..masked.cpu import bitmap_of, indices_of
from ..sparse.cpu import gather_values, scatter_values
from . import reference
from .costs import is_depthwise, read_format, sparse_pays
from .geometry import Geometry, in_format_of, memory_format, new_output


def sparse_convolution(
    x: Tensor, values: Tensor, bias: Tensor | None, crow: Tensor, col: Tensor, *sizes: Any
) -> Tensor:
    geometry, rows = Geometry(*sizes), crow.shape[0] - 1
    if not sparse_pays(x, rows, col.shape[0], geometry, False):
        return reference.sparse_convolution(x, values, bias, crow, col, *sizes)
    out = new_output(x, rows, geometry)
    bias = None if bias is None else bias.float().contiguous()
    planner = _planner(x, crow, col, geometry)
    if is_depthwise(x, rows, geometry):
        inputs = _inputs(x, values, crow, col, memory_format(x))
        kernels().depthwise_convolution(planner, *inputs, bias, *_flat(out))
    else:
        planner.forward(*_inputs(x, values, crow, col, read_format(x, geometry)), bias, *_flat(out))
    return out


def sparse_convolution_backward(
    grad: Tensor,
    x: Tensor,
    values: Tensor,
    crow: Tensor,
    col: Tensor,
    for_x: bool,
    for_values: bool,
    *sizes: Any,
) -> list[Tensor]:
    geometry = Geometry(*sizes)
    if not sparse_pays(x, crow.shape[0] - 1, col.shape[0], geometry, True):
        return reference.sparse_convolution_backward(grad, x, values, crow, col, for_x, for_values, *sizes)
    grad_x = (
        torch.empty_like(x, dtype=torch.float32, memory_format=read_format(x, geometry)) if for_x else None
    )
    grad_values = values.new_empty(values.shape, dtype=torch.float32) if for_values else None
    _planner(x, crow, col, geometry).backward(
        *_inputs(x, values, crow, col, read_format(x, geometry)),
        *_flat(grad.contiguous(memory_format=read_format(grad, geometry))),
        None if grad_x is None else _flat(grad_x)[0],
        grad_values,
    )
    grads = [] if grad_x is None else [in_format_of(x, grad_x.to(x.dtype))]
    return grads if grad_values is None else [*grads, grad_values.to(values.dtype)]


def masked_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, words: Tensor, straight_through: bool, *sizes: Any
) -> Tensor:
    indices = _mask_indices(x, weight, words, Geometry(*sizes), backward=False)
    if indices is None:
        return reference.masked_convolution(x, weight, bias, words, straight_through, *sizes)
    return sparse_convolution(x, gather_values(weight.flatten(1), *indices), bias, *indices, *sizes)


def masked_convolution_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    words: Tensor,
    straight_through: bool,
    for_x: bool,
    for_weight: bool,
    *sizes: Any,
) -> list[Tensor]:
    geometry = Geometry(*sizes)
    indices = _mask_indices(x, weight, words, geometry, backward=True)
    if indices is None:
        return reference.masked_convolution_backward(
            grad, x, weight, words, straight_through, for_x, for_weight, *sizes
        )
    grads, for_values = [], for_weight and not straight_through
    if for_x or for_values:
        values = gather_values(weight.flatten(1), *indices)
        grads = sparse_convolution_backward(grad, x, values, *indices, for_x, for_values, *sizes)
    if for_values:
        grads[-1] = scatter_values(grads[-1], *indices, geometry.columns(x)).view(weight.shape).detach()
    elif for_weight:
        grads += reference.as_outputs(x, *reference.dense_gradients(grad, x, weight, geometry, False, True))
    return grads


def _planner(x: Tensor, crow: Tensor, col: Tensor, geometry: Geometry) -> Any:
    """The extension's object for this pattern and geometry. It makes and keeps the plans."""
    kernel, stride, padding, dilation, groups = geometry
    sizes = tuple(kernel), tuple(stride), tuple(padding), tuple(dilation), groups
    return plan_for((crow, col), _new_planner, kernels(), x.shape[1], sizes)


def _new_planner(
    crow: Tensor, col: Tensor, extension: ModuleType, channels: int, sizes: tuple[Any, ...]
) -> Any:
    groups = sizes[-1]
    return extension.SparseConvolution(
        (crow.shape[0] - 1) // groups, channels // groups, col.shape[0], *sizes
    )


def _inputs(
    x: Tensor, values: Tensor, crow: Tensor, col: Tensor, layout: torch.memory_format
) -> tuple[Any, ...]:
    """The arguments that forward and backward share."""
    batch, _, height, width = x.shape
    flat, channels_last = _flat(x.contiguous(memory_format=layout))
    return (
        crow.contiguous(),
        col.contiguous(),
        flat,
        (batch, height, width),
        channels_last,
        values.float().contiguous(),
    )


def _flat(images: Tensor) -> tuple[Tensor, bool]:
    """Images without gaps as a contiguous tensor, and whether that has the channels last."""
    if images.is_contiguous():
        return images, images.shape[2] == images.shape[3] == 1
    return images.permute(0, 2, 3, 1), True


def _mask_indices(
    x: Tensor, weight: Tensor, words: Tensor, geometry: Geometry, backward: bool
) -> tuple[Tensor, Tensor] | None:
    """The mask's `crow` and `col`, unless the dense convolution is faster."""
    rows = weight.shape[0]
    bitmap = bitmap_of(words, rows, geometry.columns(x))
    if sparse_pays(x, rows, bitmap.nnz, geometry, backward, masked=True):
        return indices_of(words, bitmap, rows)
    return None
