"""Products with a dense matrix under a `BitMask`.

The product, its transpose and the masked outer product are each other's gradients. Masking is its own.
"""

from typing import Any

from torch import Tensor

from ...formats.bit_mask import BitMask
from ...runtime.checks import check_device
from ...runtime.op import Op, new_like
from ..dense import quick_linear
from ..products import as_matrix, bias_gradient, check_linear_shapes, new_output, operands


def masked_linear(
    x: Tensor, weight: Tensor, mask: BitMask, bias: Tensor | None = None, *, straight_through: bool = False
) -> Tensor:
    """`linear(x, where(mask, weight, 0), bias)`, on the sparse kernels if the mask is sparse enough to pay.

    `x` is `(..., in)`, `weight` and `mask` are `(out, in)`, and the result is `(..., out)`. With
    `straight_through`, the weight's gradient is left unmasked.

    >>> mask = sk.BitMask.from_bool(torch.tensor([[True, False]]))
    >>> sk.functional.masked_linear(torch.ones(2), torch.tensor([[3.0, 5.0]]), mask)
    tensor([3.])
    """
    x, weight, bias = operands(x, weight, bias)
    if weight.dim() != 2:
        raise ValueError(f"weight must have 2 dimensions; got shape {tuple(weight.shape)}")
    check_mask(mask, weight)
    check_linear_shapes(x, bias, *weight.shape)
    return masked_product(x, weight, bias, mask.words, False, bool(straight_through))


def check_mask(mask: BitMask, weight: Tensor) -> None:
    if not isinstance(mask, BitMask):
        raise TypeError(f"mask must be a BitMask, as BitMask.from_bool makes; got {type(mask).__name__}")
    if mask.shape != weight.shape:
        raise ValueError(f"mask must have the weight's shape, {tuple(weight.shape)}; got {tuple(mask.shape)}")
    check_device("mask", mask.words, "weight", weight)


def _save_product(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, words, ctx.transposed, ctx.straight_through = inputs
    for_x, for_weight = ctx.needs_input_grad[:2]
    ctx.save_for_backward(x if for_weight else None, weight if for_x else None, words)


def _product_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, words = ctx.saved_tensors
    for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
    grad_x = grad_weight = None
    if for_x:
        grad_x = masked_product(grad, weight, None, words, not ctx.transposed, ctx.straight_through)
    if for_weight:
        a, b = (x, grad) if ctx.transposed else (grad, x)
        if ctx.straight_through:
            grad_weight = quick_linear(as_matrix(a).T, as_matrix(b).T, None)
        else:
            grad_weight = masked_outer(a, b, words)
    return grad_x, grad_weight, bias_gradient(grad) if for_bias else None, None, None, None


def _save_outer(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _outer_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, b, words = ctx.saved_tensors
    grad_a = masked_product(b, grad, None, words, False, False) if ctx.needs_input_grad[0] else None
    grad_b = masked_product(a, grad, None, words, True, False) if ctx.needs_input_grad[1] else None
    return grad_a, grad_b, None


def _save_mask(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, words, ctx.straight_through = inputs
    ctx.save_for_backward(words)


def _mask_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    return grad if ctx.straight_through else apply_mask(grad, ctx.saved_tensors[0], False), None, None


# `straight_through` changes gradients only: back ends ignore it.

# x @ W.T + bias, or x @ W + bias when transposed, with W = where(mask, weight, 0).
masked_product = Op(
    __name__,
    "masked_product(Tensor x, Tensor weight, Tensor? bias, Tensor words, bool transposed, "
    "bool straight_through) -> Tensor",
    lambda x, weight, bias, words, transposed, _: new_output(x, weight.shape[int(transposed)]),
    _save_product,
    _product_backward,
    by_sample=True,
)
# where(mask, a.T @ b, 0), for a (..., rows) and b (..., columns).
masked_outer = Op(
    __name__,
    "masked_outer(Tensor a, Tensor b, Tensor words) -> Tensor",
    lambda a, b, words: a.new_empty((a.shape[-1], b.shape[-1])),
    _save_outer,
    _outer_backward,
)
# where(mask, dense, 0), for any shape.
apply_mask = Op(
    __name__,
    "apply_mask(Tensor dense, Tensor words, bool straight_through) -> Tensor",
    lambda dense, *_: new_like(dense),
    _save_mask,
    _mask_backward,
)
