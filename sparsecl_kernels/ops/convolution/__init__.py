"""2-D convolutions whose weight is values at a `Pattern`, or dense under a `BitMask`.

A gradient that may be differentiated in turn goes through the dense weight and torch's own formulas.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ...formats.bit_mask import BitMask
from ...formats.pattern import Pattern
from ...runtime.checks import check_device, check_integer
from ...runtime.op import Op, new_like
from ..masked import check_mask
from ..products import operands
from . import reference
from .geometry import Geometry, memory_format, new_output, padded, padding_sides, pair

Size = int | Sequence[int]


def sparse_conv2d(
    x: Tensor,
    values: Tensor,
    pattern: Pattern,
    kernel_size: Size,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """`conv2d(x, W, bias, ...)`, where W holds `values` `(nnz,)` at `pattern` and is 0 elsewhere.

    `x` is `(batch, in, height, width)` or one image, and `pattern` is the weight seen as
    `(out, in / groups * kernel height * kernel width)`. The result has the memory format of `x`.

    >>> pattern = sk.Pattern.from_mask(torch.rand(8, 3 * 3 * 3) < 0.2)
    >>> sk.functional.sparse_conv2d(torch.randn(2, 3, 10, 10), torch.randn(pattern.nnz), pattern, 3).shape
    torch.Size([2, 8, 8, 8])
    """
    if not isinstance(pattern, Pattern):
        raise TypeError(f"pattern must be a Pattern; got {type(pattern).__name__}")
    x, values, bias = operands(x, values, bias, "values")
    crow, col, (rows, columns) = pattern.crow, pattern.col, pattern.shape
    check_device("pattern", col, "x", x)
    if values.shape != col.shape:
        raise ValueError(
            f"values must have shape ({pattern.nnz},), like the pattern; got {tuple(values.shape)}"
        )
    kernel = pair("kernel_size", kernel_size, 1)
    channels, rest = divmod(columns, kernel[0] * kernel[1])
    if rest:
        raise ValueError(f"pattern must have whole kernels of {kernel} in a row; got {columns} columns")
    batch, geometry = checked_geometry(x, bias, rows, channels, kernel, stride, padding, dilation, groups)
    out = _sparse_convolution(batch, values, bias, crow, col, *geometry)
    return out if x.dim() == 4 else out[0]


def masked_conv2d(
    x: Tensor,
    weight: Tensor,
    mask: BitMask,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
    *,
    straight_through: bool = False,
) -> Tensor:
    """`conv2d(x, where(mask, weight, 0), bias, ...)`, on sparse kernels when those are faster.

    `x` is `(batch, in, height, width)` or one image. `weight` and the `BitMask` `mask` are
    `(out, in / groups, kernel height, kernel width)`. With `straight_through`, the weight's gradient is left
    unmasked.

    >>> weight = torch.randn(8, 3, 3, 3)
    >>> mask = sk.BitMask.from_bool(weight.abs() > 1)
    >>> sk.functional.masked_conv2d(torch.randn(2, 3, 10, 10), weight, mask).shape
    torch.Size([2, 8, 8, 8])
    """
    x, weight, bias = operands(x, weight, bias)
    if weight.dim() != 4:
        raise ValueError(f"weight must have 4 dimensions; got shape {tuple(weight.shape)}")
    check_mask(mask, weight)
    rows, channels, *sides = weight.shape
    kernel = pair("each side of weight's kernel", sides, 1)
    batch, geometry = checked_geometry(x, bias, rows, channels, kernel, stride, padding, dilation, groups)
    out = _masked_convolution(batch, weight, bias, mask.words, bool(straight_through), *geometry)
    return out if x.dim() == 4 else out[0]


def checked_geometry(
    x: Tensor,
    bias: Tensor | None,
    rows: int,
    channels: int,
    kernel: tuple[int, int],
    stride: Size,
    padding: Size | str,
    dilation: Size,
    groups: int,
) -> tuple[Tensor, Geometry]:
    """A checked batch and geometry, for a weight of shape `(rows, channels, *kernel)`."""
    stride, dilation = pair("stride", stride, 1), pair("dilation", dilation, 1)
    groups = check_integer("groups", groups, 1)
    if not rows or not channels:
        raise ValueError(f"the weight must have input and output channels; got {channels} and {rows}")
    if rows % groups:
        raise ValueError(f"groups must divide the {rows} output channels; got {groups}")
    shape = x.shape
    if len(shape) not in (3, 4) or shape[-3] != channels * groups or not shape[-2] * shape[-1]:
        raise ValueError(
            f"x must have shape ([batch,] {channels * groups}, height, width), with at least one pixel; "
            f"got {tuple(x.shape)}"
        )
    if bias is not None and bias.shape != (rows,):
        raise ValueError(f"bias must have shape ({rows},); got {tuple(bias.shape)}")
    batch = x if len(shape) == 4 else x[None]
    before, after = padding_sides(padding, kernel, stride, dilation)
    if before != after:
        batch = padded(batch, (0, 0), (after[0] - before[0], after[1] - before[1]))
    geometry = Geometry(kernel, stride, before, dilation, groups)
    height, width = geometry.output_size(batch.shape)
    if height < 1 or width < 1:
        raise ValueError(
            f"x, padded by {before}, must hold a kernel of {kernel} dilated by {dilation}; "
            f"got {tuple(x.shape)}"
        )
    return batch, geometry


def _save(structures: int) -> Callable[..., None]:
    """For an op with that many tensors after its bias."""

    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2], *inputs[3 : 3 + structures])
        ctx.flags, ctx.sizes = inputs[3 + structures : -5], inputs[-5:]

    return save


def _backward(op: Op, differentiable: Callable[..., tuple[Any, ...]]) -> Callable[..., tuple[Any, ...]]:
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[:3]
        arguments = grad, *ctx.saved_tensors, *ctx.flags, wanted, *ctx.sizes
        if torch.is_grad_enabled():
            return *differentiable(*arguments), *[None] * 7
        grads = iter(op(*arguments))
        return *[next(grads) if each else None for each in wanted], *[None] * 7

    return backward


def _fake_gradients(grad: Tensor, x: Tensor, weights: Tensor, *rest: Any) -> list[Tensor]:
    grads = torch.empty_like(x, memory_format=memory_format(x)), new_like(weights), x.new_empty(grad.shape[1])
    return list(compress(grads, rest[-6]))


_SIZES = "SymInt[] kernel, SymInt[] stride, SymInt[] padding, SymInt[] dilation, SymInt groups"
# A backward op returns those that are wanted of the gradients of the input, the weights and the bias.
_sparse_convolution_backward = Op(
    __name__,
    "sparse_convolution_backward(Tensor grad, Tensor x, Tensor values, Tensor crow, Tensor col, "
    f"bool[3] wanted, {_SIZES}) -> Tensor[]",
    _fake_gradients,
)
_sparse_convolution = Op(
    __name__,
    f"sparse_convolution(Tensor x, Tensor values, Tensor? bias, Tensor crow, Tensor col, {_SIZES}) -> Tensor",
    lambda x, values, bias, crow, col, *sizes: new_output(x, crow.shape[0] - 1, Geometry(*sizes)),
    _save(2),
    _backward(_sparse_convolution_backward, reference.sparse_gradients),
    by_sample=True,
)
_masked_convolution_backward = Op(
    __name__,
    "masked_convolution_backward(Tensor grad, Tensor x, Tensor weight, Tensor words, bool straight_through, "
    f"bool[3] wanted, {_SIZES}) -> Tensor[]",
    _fake_gradients,
)
_masked_convolution = Op(
    __name__,
    "masked_convolution(Tensor x, Tensor weight, Tensor? bias, Tensor words, bool straight_through, "
    f"{_SIZES}) -> Tensor",
    lambda x, weight, bias, words, _, *sizes: new_output(x, weight.shape[0], Geometry(*sizes)),
    _save(1),
    _backward(_masked_convolution_backward, reference.masked_gradients),
    by_sample=True,
)
