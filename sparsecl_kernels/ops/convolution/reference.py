"""Convolutions that build the dense weight and call torch's own, on any device.

The weight is built by the sparse and masked ops, so that each device uses its kernels for that.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...runtime.torch_compat import without_autocast
from ..masked import apply_mask
from ..sparse import gather_values, scatter_values
from .geometry import Geometry, in_format, is_channels_last


def dense_weight(x: Tensor, values: Tensor, crow: Tensor, col: Tensor, geometry: Geometry) -> Tensor:
    matrix = scatter_values(values, crow, col, geometry.columns(x))
    return matrix.view(matrix.shape[0], x.shape[1] // geometry.groups, *geometry.kernel)


def dense_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    with without_autocast():
        return in_format(torch.conv2d(x, weight, bias, *geometry[1:]), is_channels_last(x))


def dense_gradients(
    grad: Tensor, x: Tensor, weight: Tensor, geometry: Geometry, wanted: Sequence[bool]
) -> tuple[Any, Any, Any]:
    """Of the input, the weight and the bias. They are differentiable, and None unless wanted."""
    kernel, stride, padding, dilation, groups = geometry
    if x.is_cpu and max(kernel) == 1 < max(stride) and weight.shape[1] < 16 and x.stride(1) == 1:
        # Channels-last, oneDNN writes outside its buffers for this weight's gradient (seen in torch 2.13).
        x, weight = (each.clone(memory_format=torch.contiguous_format) for each in (x, weight))
    grads = torch.ops.aten.convolution_backward.default(
        grad, x, weight, (weight.shape[0],), stride, padding, dilation, False, (0, 0), groups, wanted
    )
    return grads[0] if wanted[0] else None, grads[1] if wanted[1] else None, grads[2] if wanted[2] else None


def sparse_gradients(
    grad: Tensor, x: Tensor, values: Tensor, crow: Tensor, col: Tensor, wanted: Sequence[bool], *sizes: Any
) -> tuple[Any, Any, Any]:
    geometry = Geometry(*sizes)
    weight = dense_weight(x, values, crow, col, geometry)
    grad_x, grad_weight, grad_bias = dense_gradients(grad, x, weight, geometry, wanted)
    return grad_x, gather_values(grad_weight.flatten(1), crow, col) if wanted[1] else None, grad_bias


def masked_gradients(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    words: Tensor,
    straight_through: bool,
    wanted: Sequence[bool],
    *sizes: Any,
) -> tuple[Any, Any, Any]:
    masked = apply_mask(weight, words, straight_through)
    grad_x, grad_weight, grad_bias = dense_gradients(grad, x, masked, Geometry(*sizes), wanted)
    if wanted[1] and not straight_through:
        grad_weight = apply_mask(grad_weight, words, False)
    return grad_x, grad_weight, grad_bias


def present(grads: Sequence[Tensor | None]) -> list[Tensor]:
    """What a backward op returns."""
    return [each for each in grads if each is not None]


def _as_outputs(x: Tensor, grad_x: Any, grad_weight: Any, grad_bias: Any) -> list[Tensor]:
    if grad_x is not None:
        grad_x = in_format(grad_x, is_channels_last(x))
    if grad_weight is not None and grad_weight.dim() == 4:
        grad_weight = in_format(grad_weight, False)
    return present((grad_x, grad_weight, grad_bias))


def sparse_convolution(
    x: Tensor, values: Tensor, bias: Tensor | None, crow: Tensor, col: Tensor, *sizes: Any
) -> Tensor:
    geometry = Geometry(*sizes)
    return dense_convolution(x, dense_weight(x, values, crow, col, geometry), bias, geometry)


def sparse_convolution_backward(grad: Tensor, x: Tensor, *rest: Any) -> list[Tensor]:
    return _as_outputs(x, *sparse_gradients(grad, x, *rest))


def masked_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, words: Tensor, straight_through: bool, *sizes: Any
) -> Tensor:
    return dense_convolution(x, apply_mask(weight, words, False), bias, Geometry(*sizes))


def masked_convolution_backward(grad: Tensor, x: Tensor, *rest: Any) -> list[Tensor]:
    return _as_outputs(x, *masked_gradients(grad, x, *rest))
