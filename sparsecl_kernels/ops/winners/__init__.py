"""Sparse activations: encoders that select from a dense product, and the decoder that gathers weight rows."""

from typing import Any, overload

import torch
from torch import Tensor

from ...formats.ragged_winners import RaggedWinners
from ...formats.winners import Winners, check_rows, check_winners
from ...runtime.checks import check_device, check_floating, check_integer, check_real, check_tensor
from ...runtime.op import Op
from ...runtime.precision import working_dtype
from ..products import check_linear_shapes, operands
from ..selection import new_selection
from .products import Gradients, for_inputs, note_layout, outer, product, ragged_product
from .products import winners_dots as winners_dots
from .products import winners_outer as winners_outer
from .products import winners_product as winners_product
from .rows import table_operands
from .whole_rows import winners_to_rows


@overload
def topk_linear(
    x: Tensor,
    weight: Tensor,
    k: int,
    bias: Tensor | None = None,
    *,
    relu: bool = False,
    magnitude: bool = False,
) -> Winners: ...
@overload
def topk_linear(
    x: Tensor,
    weight: Tensor,
    k: int,
    bias: Tensor | None = None,
    *,
    relu: bool = False,
    magnitude: bool = False,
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
    magnitude: bool = False,
    dead: Tensor | None = None,
    dead_k: int | None = None,
) -> Winners | tuple[Winners, Winners]:
    """`select_winners(linear(x, weight, bias), k)`, without storing all of a large batch's pre-activations.

    `x` is `(..., in)`, `weight` is `(out, in)`, and the winners' values are `(..., k)`. With `relu`, negative
    winners become 0. With `magnitude`, units are ranked by absolute value and keep their signs.

    Given a bool mask `dead`, `(out,)`, it returns a second selection too: the `dead_k` (by default `k`)
    largest of those units. If fewer units are dead, the remaining values are 0.

    >>> sk.functional.topk_linear(torch.randn(8, 16), torch.randn(100, 16), 3).values.shape
    torch.Size([8, 3])
    """
    x, weight, bias, width = _encoder_operands(x, weight, bias)
    k, encode = check_integer("k", k, 0, width), magnitude_product if magnitude else topk_product
    if dead is None and dead_k is None:
        values, indices = encode(x, weight, bias, k, bool(relu), None, 0)
        return Winners(values, indices, width)

    dead, dead_k = _checked_dead(dead, k if dead_k is None else dead_k, weight)
    both = encode(x, weight, bias, k, bool(relu), dead, dead_k)
    (values, dead_values), (indices, dead_indices) = (each.split([k, dead_k], -1) for each in both)
    return Winners(values, indices, width), Winners(
        dead_values.where(dead[dead_indices], 0), dead_indices, width
    )


def batch_topk_linear(x: Tensor, weight: Tensor, k: int, bias: Tensor | None = None) -> RaggedWinners:
    """The `k * rows` largest positive entries of `linear(x, weight, bias)`, wherever in the batch they lie.

    `x` is `(..., in)`, `weight` is `(out, in)`, and the winners have shape `(..., out)`. NaN ranks highest,
    and earlier rows and units win ties. A large batch's pre-activations are never held at once.

    >>> winners = sk.functional.batch_topk_linear(torch.randn(8, 16), torch.randn(100, 16), 3)
    >>> int(winners.lengths.sum())
    24
    """
    x, weight, bias, width = _encoder_operands(x, weight, bias)
    values, indices, lengths = batch_topk_product(x, weight, bias, check_integer("k", k, 0, width))
    return RaggedWinners(values, indices, lengths, width)


def threshold_linear(
    x: Tensor, weight: Tensor, threshold: Tensor | float, bias: Tensor | None = None
) -> RaggedWinners:
    """`threshold_winners(linear(x, weight, bias), threshold)`, without storing all the pre-activations.

    `x` is `(..., in)`, `weight` is `(out, in)`, and `threshold` is one number or `(out,)`. The result is
    `RaggedWinners` of shape `(..., out)`.

    >>> sk.functional.threshold_linear(torch.ones(1, 1), torch.tensor([[1.0], [3.0]]), 2.0).to_dense()
    tensor([[0., 3.]])
    """
    x, weight, bias, width = _encoder_operands(x, weight, bias)
    values, indices, lengths = threshold_product(x, weight, bias, _thresholds(threshold, x, width))
    return RaggedWinners(values, indices, lengths, width)


def threshold_winners(
    x: Tensor, threshold: Tensor | float = 0.0, *, magnitude: bool = False
) -> RaggedWinners:
    """The entries of `x`, `(..., width)`, that are above `threshold`, as `RaggedWinners`.

    `threshold` is one number or `(width,)`, and gets no gradient. With `magnitude`, absolute values are
    compared with it. NaN always passes.

    >>> sk.functional.threshold_winners(torch.tensor([[1.0, -2, 3], [0, 0, -4]])).lengths
    tensor([2, 0])
    """
    check_rows("x", x)
    width = x.shape[-1]
    values, indices, lengths = passing_winners(x, _thresholds(threshold, x, width), bool(magnitude))
    return RaggedWinners(values, indices, lengths, width)


def winners_linear(
    winners: Winners | RaggedWinners, weight: Tensor, bias: Tensor | None = None, *, sparse_grad: bool = False
) -> Tensor:
    """`winners.to_dense() @ weight + bias`, reading only the winners' rows.

    `weight` is `(in, out)`, like an embedding table, and the result is `(..., out)`. With `sparse_grad`, the
    weight's gradient is a sparse tensor of the rows that were read. A transposed weight is read in place.

    >>> winners = sk.Winners(torch.tensor([[2.0]]), torch.tensor([[1]]), width=3)
    >>> sk.functional.winners_linear(winners, torch.tensor([[1.0], [5.0], [9.0]]))
    tensor([[10.]])
    """
    check_tensor("weight", weight)
    units, features = _matrix_shape(weight)
    check_winners(winners, units, (Winners, RaggedWinners))
    values, bias, dtype = table_operands(winners.values, weight, bias)
    if bias is not None and bias.shape != (features,):
        raise ValueError(f"bias must have shape ({features},); got {tuple(bias.shape)}")
    if isinstance(winners, Winners):
        out = winners_product(values, winners.indices, weight, bias, bool(sparse_grad))
    else:
        out = ragged_product(values, winners.indices, weight, bias, bool(sparse_grad), winners.lengths)
    return out if out.dtype is dtype else out.to(dtype)


def _matrix_shape(weight: Tensor) -> torch.Size:
    if weight.dim() != 2:
        raise ValueError(f"weight must have 2 dimensions; got shape {tuple(weight.shape)}")
    return weight.shape


def _encoder_operands(
    x: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None, int]:
    """The checked operands, and the number of units."""
    x, weight, bias = operands(x, weight, bias)
    width, features = _matrix_shape(weight)
    check_linear_shapes(x, bias, width, features)
    return x, weight, bias, width


def _checked_dead(dead: Tensor | None, dead_k: int, weight: Tensor) -> tuple[Tensor, int]:
    if dead is None:
        raise ValueError("dead_k needs dead, the units to choose among")
    check_tensor("dead", dead)
    if dead.dtype is not torch.bool:
        raise TypeError(f"dead must be a bool tensor; got {dead.dtype}")
    if dead.shape != weight.shape[:1]:
        raise ValueError(f"dead must have shape ({weight.shape[0]},); got {tuple(dead.shape)}")
    check_device("dead", dead, "weight", weight)
    return dead, check_integer("dead_k", dead_k, 0, weight.shape[0])


def _thresholds(threshold: Tensor | float, x: Tensor, width: int) -> Tensor:
    """One for each unit, in the precision in which scores rank."""
    if not isinstance(threshold, Tensor):
        return x.new_full((width,), check_real("threshold", threshold), dtype=working_dtype(x))
    check_floating("threshold", threshold)
    check_device("threshold", threshold, "x", x)
    if threshold.shape not in ((), (width,)):
        raise ValueError(f"threshold must be a scalar or have shape ({width},); got {tuple(threshold.shape)}")
    return threshold.detach().to(working_dtype(x)).expand(width).contiguous()


def _unknown_count(like: Tensor) -> int | torch.SymInt:
    """The number of winners, to a tracer. On the meta device, which has no symbols, there are none."""
    return 0 if like.is_meta else torch.library.get_ctx().new_dynamic_size()


def _new_ragged(x: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    count = _unknown_count(x)
    return (
        x.new_empty(count),
        x.new_empty(count, dtype=torch.int64),
        x.new_empty(x.shape[:-1], dtype=torch.int64),
    )


def _save_encoder(ctx: Any, inputs: tuple[Any, ...], rectified: Tensor | None, *places: Tensor) -> None:
    x, weight = inputs[:2]
    for_x, for_weight = ctx.needs_input_grad[:2]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(x if for_weight else None, weight if for_x else None, rectified, *places)
    note_layout(ctx, weight)


def _save_topk(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    relu = inputs[4]
    _save_encoder(ctx, inputs, output[0] if relu else None, output[1])


def _save_ragged(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    _save_encoder(ctx, inputs, None, *output[1:])


def _encoder_backward(ctx: Any, grad: Tensor | None, *_: None) -> Gradients:
    if grad is None:
        return for_inputs(ctx)
    x, weight, rectified, indices, *lengths = ctx.saved_tensors
    for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
    if rectified is not None:
        grad = grad.masked_fill(rectified == 0, 0)
    grad_x = product(grad, indices, weight, *lengths) if for_x else None
    grad_weight = outer(grad, indices, x, *ctx.layout, *lengths) if for_weight else None
    grad_bias = None
    if for_bias:
        ones = grad.new_ones(*(lengths[0].shape if lengths else grad.shape[:-1]), 1)
        grad_bias = outer(grad, indices, ones, ctx.layout[0], False, *lengths).squeeze(1)
    return for_inputs(ctx, grad_x, grad_weight, grad_bias)


def _save_passing(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[1:])
    ctx.width = inputs[0].shape[-1]


def _passing_backward(ctx: Any, grad: Tensor | None, *_: None) -> Gradients:
    return for_inputs(ctx, None if grad is None else winners_to_rows(grad, *ctx.saved_tensors, ctx.width))


# Values and indices (..., k + dead_k), ranked by value or by magnitude. `encoder` serves any back end.
topk_product, magnitude_product = (
    Op(
        __name__,
        f"{name}(Tensor x, Tensor weight, Tensor? bias, SymInt k, bool relu, Tensor? dead, SymInt dead_k)"
        " -> (Tensor, Tensor)",
        lambda x, weight, bias, k, relu, dead, dead_k: new_selection(x, k + dead_k),
        _save_topk,
        _encoder_backward,
    )
    for name in ("topk_product", "magnitude_product")
)
# The values, indices and lengths of ragged winners. `ragged_encoder` serves any back end.
batch_topk_product = Op(
    __name__,
    "batch_topk_product(Tensor x, Tensor weight, Tensor? bias, SymInt k) -> (Tensor, Tensor, Tensor)",
    _new_ragged,
    _save_ragged,
    _encoder_backward,
    dynamic=True,
)
threshold_product = Op(
    __name__,
    "threshold_product(Tensor x, Tensor weight, Tensor? bias, Tensor thresholds) -> (Tensor, Tensor, Tensor)",
    _new_ragged,
    _save_ragged,
    _encoder_backward,
    dynamic=True,
)
# The ascending flat positions of the scores, (..., width), that are NaN or above their unit's threshold.
passing = Op(
    __name__,
    "passing(Tensor scores, Tensor thresholds, bool magnitude) -> Tensor",
    lambda scores, *_: scores.new_empty(_unknown_count(scores), dtype=torch.int64),
    dynamic=True,
)
# The same scores, as the values, indices and lengths of ragged winners.
passing_winners = Op(
    __name__,
    "passing_winners(Tensor scores, Tensor thresholds, bool magnitude) -> (Tensor, Tensor, Tensor)",
    _new_ragged,
    _save_passing,
    _passing_backward,
    dynamic=True,
)
