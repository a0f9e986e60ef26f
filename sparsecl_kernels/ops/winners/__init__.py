"""Products with sparse activations: the top-k encoder, and the decoder that gathers weight rows.

The gathering product, its sampled dots and its outer product are each other's gradients, and the encoder's.
"""

from typing import Any, overload

import torch
from torch import Tensor

from ...formats.winners import Winners, check_winners
from ...runtime.checks import check_device, check_integer, check_tensor
from ...runtime.op import Op
from ..products import bias_gradient, check_linear_shapes, new_output, operands
from ..selection import new_selection
from .rows import distinct_rows, row_sparse, table_operands


@overload
def topk_linear(
    x: Tensor, weight: Tensor, k: int, bias: Tensor | None = None, *, relu: bool = False
) -> Winners: ...
@overload
def topk_linear(
    x: Tensor,
    weight: Tensor,
    k: int,
    bias: Tensor | None = None,
    *,
    relu: bool = False,
    dead: Tensor,
    dead_k: int | None = None,
) -> tuple[Winners, Winners]: ...
def topk_linear(
    x: Tensor,
    weight: Tensor,
    k: int,
    bias: Tensor | None = None,
    *,
    relu: bool = False,
    dead: Tensor | None = None,
    dead_k: int | None = None,
) -> Winners | tuple[Winners, Winners]:
    """`select_winners(linear(x, weight, bias), k)`, without ever holding a large batch's pre-activations.

    `x` is `(..., in)` and `weight` is `(out, in)`. Given `dead`, a bool for each output, it returns a second
    selection too: the `dead_k` (by default `k`) largest of those units, with zeros if they are fewer.
    """
    x, weight, bias = operands(x, weight, bias)
    width, features = _matrix_shape(weight)
    check_linear_shapes(x, bias, width, features)
    k = check_integer("k", k, 0, width)
    if dead is None:
        if dead_k is not None:
            raise ValueError("dead_k needs dead, the units to choose among")
        values, indices = topk_product(x, weight, bias, k, bool(relu), None, 0)
        return Winners(values, indices, width)

    _check_dead(dead, weight)
    dead_k = k if dead_k is None else check_integer("dead_k", dead_k, 0, width)
    both = topk_product(x, weight, bias, k, bool(relu), dead, dead_k)
    (values, dead_values), (indices, dead_indices) = (each.split([k, dead_k], -1) for each in both)
    return Winners(values, indices, width), Winners(
        dead_values.where(dead[dead_indices], 0), dead_indices, width
    )


def winners_linear(
    winners: Winners, weight: Tensor, bias: Tensor | None = None, *, sparse_grad: bool = False
) -> Tensor:
    """`winners.to_dense() @ weight + bias`, reading only the winners' rows.

    `weight` is `(in, out)`, like an embedding table, and the result is `(..., out)`. With `sparse_grad`, the
    weight's gradient is a sparse tensor of the rows that were read.
    """
    check_tensor("weight", weight)
    units, features = _matrix_shape(weight)
    check_winners(winners, units)
    values, bias, dtype = table_operands(winners.values, weight, bias)
    if bias is not None and bias.shape != (features,):
        raise ValueError(f"bias must have shape ({features},); got {tuple(bias.shape)}")
    out = winners_product(values, winners.indices, weight, bias, bool(sparse_grad))
    return out if out.dtype is dtype else out.to(dtype)


def _matrix_shape(weight: Tensor) -> torch.Size:
    if weight.dim() != 2:
        raise ValueError(f"weight must have 2 dimensions; got shape {tuple(weight.shape)}")
    return weight.shape


def _check_dead(dead: Tensor, weight: Tensor) -> None:
    check_tensor("dead", dead)
    if dead.dtype is not torch.bool:
        raise TypeError(f"dead must be a bool tensor; got {dead.dtype}")
    if dead.shape != weight.shape[:1]:
        raise ValueError(f"dead must have shape ({weight.shape[0]},); got {tuple(dead.shape)}")
    check_device("dead", dead, "weight", weight)


def _save_pair(ctx: Any, first: Tensor, indices: Tensor, second: Tensor) -> None:
    """For an op that is linear in its first and third arguments: each is needed for the other's gradient."""
    for_first, _, for_second = ctx.needs_input_grad[:3]
    ctx.save_for_backward(first if for_second else None, indices, second if for_first else None)


def _save_with_weight(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _save_pair(ctx, *inputs[:3])
    ctx.units = inputs[2].shape[0]


def _save_product(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _save_with_weight(ctx, inputs, output)
    ctx.sparse_grad = inputs[4]


def _product_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    values, indices, weight = ctx.saved_tensors
    for_values, _, for_weight, for_bias = ctx.needs_input_grad[:4]
    grad_values = winners_dots(grad, indices, weight) if for_values else None
    grad_weight = None
    if for_weight and ctx.sparse_grad:
        rows, slots = distinct_rows(indices, ctx.units)
        grad_weight = row_sparse(rows, winners_outer(values, slots, grad, rows.shape[0]), ctx.units)
    elif for_weight:
        grad_weight = winners_outer(values, indices, grad, ctx.units)
    return grad_values, None, grad_weight, bias_gradient(grad) if for_bias else None, None


def _dots_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, indices, weight = ctx.saved_tensors
    grad_a = winners_product(grad, indices, weight, None, False) if ctx.needs_input_grad[0] else None
    return grad_a, None, winners_outer(grad, indices, a, ctx.units) if ctx.needs_input_grad[2] else None


def _outer_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    values, indices, a = ctx.saved_tensors
    grad_values = winners_dots(a, indices, grad) if ctx.needs_input_grad[0] else None
    grad_a = winners_product(values, indices, grad, None, False) if ctx.needs_input_grad[2] else None
    return grad_values, None, grad_a, None


def _save_topk(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, _, _, relu = inputs[:5]
    for_x, for_weight = ctx.needs_input_grad[:2]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(
        x if for_weight else None, weight if for_x else None, output[0] if relu else None, output[1]
    )
    ctx.units = weight.shape[0]


def _topk_backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 7
    x, weight, rectified, indices = ctx.saved_tensors
    for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
    if rectified is not None:
        grad = grad.masked_fill(rectified == 0, 0)
    grad_x = winners_product(grad, indices, weight, None, False) if for_x else None
    grad_weight = winners_outer(grad, indices, x, ctx.units) if for_weight else None
    grad_bias = None
    if for_bias:
        grad_bias = winners_outer(grad, indices, grad.new_ones(*grad.shape[:-1], 1), ctx.units).squeeze(1)
    return grad_x, grad_weight, grad_bias, None, None, None, None


# Below, `values` and `indices` are (..., k), `a` is (..., features) and `weight` is (units, features).

# The sum over k of values * weight[indices], plus bias. `sparse_grad` changes gradients only.
winners_product: Op = Op(
    __name__,
    "winners_product(Tensor values, Tensor indices, Tensor weight, Tensor? bias, bool sparse_grad) -> Tensor",
    lambda values, indices, weight, *_: new_output(values, weight.shape[1]),
    _save_product,
    _product_backward,
)
# The dot of each row of `a` with each of its weight[indices].
winners_dots: Op = Op(
    __name__,
    "winners_dots(Tensor a, Tensor indices, Tensor weight) -> Tensor",
    lambda a, indices, weight: a.new_empty(indices.shape),
    _save_with_weight,
    _dots_backward,
)
# Winners(values, indices, units).to_dense().T @ a.
winners_outer: Op = Op(
    __name__,
    "winners_outer(Tensor values, Tensor indices, Tensor a, SymInt units) -> Tensor",
    lambda values, indices, a, units: values.new_empty((units, a.shape[-1])),
    lambda ctx, inputs, output: _save_pair(ctx, *inputs[:3]),
    _outer_backward,
)
# Values and indices (..., k + dead_k): `encoder` serves any back end.
topk_product = Op(
    __name__,
    "topk_product(Tensor x, Tensor weight, Tensor? bias, SymInt k, bool relu, Tensor? dead, SymInt dead_k)"
    " -> (Tensor, Tensor)",
    lambda x, weight, bias, k, relu, dead, dead_k: new_selection(x, k + dead_k),
    _save_topk,
    _topk_backward,
)
