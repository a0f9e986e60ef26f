"""Convolutions that build the dense weight and call torch's own, on any device.

The weight is built by the sparse and masked ops, so that each device uses its kernels for that.
"""

from typing import Any

import torch
from torch import Tensor

from ..masked import apply_mask
from ..sparse import gather_values, scatter_values
from .geometry import Geometry, in_format_of


def dense_weight(x: Tensor, values: Tensor, crow: Tensor, col: Tensor, geometry: Geometry) -> Tensor:
    matrix = scatter_values(values, crow, col, geometry.columns(x))
    return matrix.view(matrix.shape[0], x.shape[1] // geometry.groups, *geometry.kernel)


def dense_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    with torch._C._DisableAutocast():
        return in_format_of(x, torch.conv2d(x, weight, bias, *geometry[1:]))


def dense_gradients(
    grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, for_x: bool, for_weight: bool
) -> tuple[Any, Any]:
    """Differentiable. One that is not asked for is None."""
    _, stride, padding, dilation, groups = geometry
    grads = torch.ops.aten.convolution_backward.default(
        grad, x, weight, None, stride, padding, dilation, False, (0, 0), groups, (for_x, for_weight, False)
    )
    return grads[0] if for_x else None, grads[1] if for_weight else None


def sparse_gradients(
    grad: Tensor,
    x: Tensor,
    values: Tensor,
    crow: Tensor,
    col: Tensor,
    for_x: bool,
    for_values: bool,
    *sizes: Any,
) -> tuple[Any, Any]:
    geometry = Geometry(*sizes)
    weight = dense_weight(x, values, crow, col, geometry)
    grad_x, grad_weight = dense_gradients(grad, x, weight, geometry, for_x, for_values)
    return grad_x, gather_values(grad_weight.flatten(1), crow, col) if for_values else None


def masked_gradients(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    words: Tensor,
    straight_through: bool,
    for_x: bool,
    for_weight: bool,
    *sizes: Any,
) -> tuple[Any, Any]:
    masked = apply_mask(weight, words, straight_through)
    grad_x, grad_weight = dense_gradients(grad, x, masked, Geometry(*sizes), for_x, for_weight)
    return grad_x, apply_mask(
        grad_weight, words, False
    ) if for_weight and not straight_through else grad_weight


def as_outputs(x: Tensor, grad_x: Tensor | None, grad_weight: Tensor | None) -> list[Tensor]:
    """What a backward op returns: the gradients that were asked for, that of `x` first."""
    first = [] if grad_x is None else [in_format_of(x, grad_x)]
    return first if grad_weight is None else [*first, grad_weight.flatten().view(grad_weight.shape).detach()]


def sparse_convolution(
    x: Tensor, values: Tensor, bias: Tensor | None, crow: Tensor, col: Tensor, *sizes: Any
) -> Tensor:
    geometry = Geometry(*sizes)
    return dense_convolution(x, dense_weight(x, values, crow, col, geometry), bias, geometry)


def sparse_convolution_backward(grad: Tensor, x: Tensor, *rest: Any) -> list[Tensor]:
    return as_outputs(x, *sparse_gradients(grad, x, *rest))


def masked_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, words: Tensor, straight_through: bool, *sizes: Any
) -> Tensor:
    return dense_convolution(x, apply_mask(weight, words, False), bias, Geometry(*sizes))


def masked_convolution_backward(grad: Tensor, x: Tensor, *rest: Any) -> list[Tensor]:
    return as_outputs(x, *masked_gradients(grad, x, *rest))
