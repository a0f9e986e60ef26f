"""The gathering product, its sampled dots and its outer product, which are each other's gradients.

Each has two forms. For `Winners`, `values` and `indices` are `(..., k)`. For `RaggedWinners` they are `(n,)`,
and `lengths`, `(...)`, is a last argument. `a` is `(..., features)` and `weight` is `(units, features)`.
"""

from typing import Any

from torch import Tensor

from ...runtime.op import Op
from ..products import bias_gradient, new_output
from .rows import distinct_rows, is_transposed, new_table, row_sparse

FAMILY = __name__.rpartition(".")[0]
Gradients = tuple[Tensor | None, ...]


def product(values: Tensor, indices: Tensor, weight: Tensor, *lengths: Tensor) -> Tensor:
    return (ragged_product if lengths else winners_product)(values, indices, weight, None, False, *lengths)


def dots(a: Tensor, indices: Tensor, weight: Tensor, *lengths: Tensor) -> Tensor:
    return (ragged_dots if lengths else winners_dots)(a, indices, weight, *lengths)


def outer(
    values: Tensor, indices: Tensor, a: Tensor, units: int, transposed: bool, *lengths: Tensor
) -> Tensor:
    if lengths:
        return ragged_outer(values, indices, a, units, transposed, *lengths)
    if not transposed:
        return winners_outer(values, indices, a, units)
    equal = indices.new_full(indices.shape[:-1], indices.shape[-1])
    return ragged_outer(values.flatten(), indices.flatten(), a, units, True, equal)


def note_layout(ctx: Any, weight: Tensor) -> None:
    """A gradient is made in its weight's layout, since autograd would copy it into that, slowly."""
    ctx.layout = weight.shape[0], is_transposed(weight)


def for_inputs(ctx: Any, *leading: Tensor | None) -> Gradients:
    """The first inputs' gradients, and None for the rest."""
    return *leading, *[None] * (len(ctx.needs_input_grad) - len(leading))


def _save_pair(ctx: Any, first: Tensor, indices: Tensor, second: Tensor, *lengths: Tensor) -> None:
    """For an op that is linear in its first and third arguments: each is needed for the other's gradient."""
    for_first, _, for_second = ctx.needs_input_grad[:3]
    ctx.save_for_backward(first if for_second else None, indices, second if for_first else None, *lengths)


def _save_product(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    values, indices, weight, _, ctx.sparse_grad, *lengths = inputs
    _save_pair(ctx, values, indices, weight, *lengths)
    note_layout(ctx, weight)


def _product_backward(ctx: Any, grad: Tensor) -> Gradients:
    values, indices, weight, *lengths = ctx.saved_tensors
    for_values, _, for_weight, for_bias = ctx.needs_input_grad[:4]
    grad_values = dots(grad, indices, weight, *lengths) if for_values else None
    grad_weight, (units, transposed) = None, ctx.layout
    if for_weight and ctx.sparse_grad:
        rows, slots = distinct_rows(indices, units)
        grad_weight = row_sparse(rows, outer(values, slots, grad, rows.shape[0], False, *lengths), units)
    elif for_weight:
        grad_weight = outer(values, indices, grad, units, transposed, *lengths)
    return for_inputs(ctx, grad_values, None, grad_weight, bias_gradient(grad) if for_bias else None)


def _save_dots(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _save_pair(ctx, *inputs)
    note_layout(ctx, inputs[2])


def _dots_backward(ctx: Any, grad: Tensor) -> Gradients:
    a, indices, weight, *lengths = ctx.saved_tensors
    grad_a = product(grad, indices, weight, *lengths) if ctx.needs_input_grad[0] else None
    grad_weight = outer(grad, indices, a, *ctx.layout, *lengths) if ctx.needs_input_grad[2] else None
    return for_inputs(ctx, grad_a, None, grad_weight)


def _save_outer(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _save_pair(ctx, *inputs[:3], *inputs[5:])


def _outer_backward(ctx: Any, grad: Tensor) -> Gradients:
    values, indices, a, *lengths = ctx.saved_tensors
    grad_values = dots(a, indices, grad, *lengths) if ctx.needs_input_grad[0] else None
    grad_a = product(values, indices, grad, *lengths) if ctx.needs_input_grad[2] else None
    return for_inputs(ctx, grad_values, None, grad_a)


# Each row's sum of values * weight[indices], plus bias. `sparse_grad` changes gradients only.
_PRODUCT = "Tensor values, Tensor indices, Tensor weight, Tensor? bias, bool sparse_grad"
winners_product: Op = Op(
    FAMILY,
    f"winners_product({_PRODUCT}) -> Tensor",
    lambda values, indices, weight, *_: new_output(values, weight.shape[1]),
    _save_product,
    _product_backward,
)
ragged_product: Op = Op(
    FAMILY,
    f"ragged_product({_PRODUCT}, Tensor lengths) -> Tensor",
    lambda values, indices, weight, bias, _, lengths: values.new_empty((*lengths.shape, weight.shape[1])),
    _save_product,
    _product_backward,
)

# The dot of each row of `a` with each of its weight[indices].
winners_dots: Op = Op(
    FAMILY,
    "winners_dots(Tensor a, Tensor indices, Tensor weight) -> Tensor",
    lambda a, indices, *_: a.new_empty(indices.shape),
    _save_dots,
    _dots_backward,
)
ragged_dots: Op = Op(
    FAMILY,
    "ragged_dots(Tensor a, Tensor indices, Tensor weight, Tensor lengths) -> Tensor",
    lambda a, indices, *_: a.new_empty(indices.shape),
    _save_dots,
    _dots_backward,
)

# The winners' dense rows, transposed, times `a`. A `transposed` result lies column by column.
winners_outer: Op = Op(
    FAMILY,
    "winners_outer(Tensor values, Tensor indices, Tensor a, SymInt units) -> Tensor",
    lambda values, indices, a, units: values.new_empty((units, a.shape[-1])),
    _save_outer,
    _outer_backward,
)
ragged_outer: Op = Op(
    FAMILY,
    "ragged_outer(Tensor values, Tensor indices, Tensor a, SymInt units, bool transposed, Tensor lengths)"
    " -> Tensor",
    lambda values, indices, a, units, transposed, _: new_table(values, units, a.shape[-1], transposed),
    _save_outer,
    _outer_backward,
)
