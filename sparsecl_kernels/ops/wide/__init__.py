"""Products with a layer whose synapses are hashed, not stored.

The product, its sampled dots and its outer product are each other's gradients, and the fused selection's.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...formats.bit_mask import BitMask
from ...formats.winners import Winners, check_winners
from ...runtime.checks import check_device, check_integer
from ...runtime.op import Op
from ...runtime.philox import checked_seed
from ...runtime.precision import in_dtype
from ..products import autocast, new_output
from ..selection import new_selection
from ..winners.rows import distinct_rows, row_sparse, table_operands
from .wiring import LARGEST_WIDTH, Wiring


def wide_linear(
    winners: Winners,
    out_features: int,
    *,
    fan_out: int,
    seed: int | Tensor,
    weight: Tensor | None = None,
    mask: BitMask | None = None,
    k: int | None = None,
    sparse_grad: bool = False,
) -> Any:
    """The product of `WideLinear`, as a function: it sends each winner's value to `fan_out` outputs.

    The result is `(..., out_features)` or, with `k`, its `k` largest entries as `Winners`. Synapse j of a
    unit reaches one of the outputs `[j * out_features // fan_out, (j + 1) * out_features // fan_out)`, chosen
    by `seed`, which is an int or an int64 scalar.

    `weight` and `mask` are `(winners.width, fan_out)`. Without `weight`, each synapse weighs
    `±1 / sqrt(fan_out)`, with its sign from the seed. With `sparse_grad`, the weight's gradient is a sparse
    tensor of the winners' rows.

    >>> winners = sk.functional.select_winners(torch.randn(8, 100), 5)
    >>> sk.functional.wide_linear(winners, 1000, fan_out=16, seed=0).shape
    torch.Size([8, 1000])
    """
    check_winners(winners, getattr(winners, "width", 0))
    wiring = checked_wiring(winners.width, out_features, fan_out)
    if not isinstance(seed, Tensor):
        seed = winners.indices.new_full((), checked_seed(seed))
    elif seed.dtype is not torch.int64 or seed.dim():
        raise TypeError(
            f"seed must be an int or an int64 scalar; got {seed.dtype} of shape {tuple(seed.shape)}"
        )
    if mask is not None and not isinstance(mask, BitMask):
        raise TypeError(f"mask must be a BitMask, as BitMask.from_bool makes; got {type(mask).__name__}")
    shape = wiring.in_features, wiring.fan_out
    for name, each in ("weight", weight), ("mask", mask):
        if isinstance(each, Tensor | BitMask) and each.shape != shape:
            raise ValueError(f"{name} must have shape {shape}; got {tuple(each.shape)}")
    k = None if k is None else check_integer("k", k, 0, wiring.out_features)
    return propagate(
        winners, weight, None if mask is None else mask.words, seed, wiring, k, bool(sparse_grad)
    )


def checked_wiring(in_features: int, out_features: int, fan_out: int) -> Wiring:
    """That of a whole layer."""
    in_features = check_integer("in_features", in_features, 0, LARGEST_WIDTH)
    out_features = check_integer("out_features", out_features, 1, LARGEST_WIDTH)
    fan_out = check_integer("fan_out", fan_out, 1, out_features)
    return Wiring(in_features, out_features, fan_out, 0, fan_out)


def propagate(
    winners: Winners,
    weight: Tensor | None,
    words: Tensor | None,
    seed: Tensor,
    wiring: Wiring,
    k: int | None,
    sparse_grad: bool,
) -> Any:
    """`wide_linear` over the stripes at hand, for a weight and mask that are known to fit them."""
    check_winners(winners, wiring.in_features)
    if weight is None:
        (values,) = autocast(winners.values)
        dtype = values.dtype
    else:
        values, _, dtype = table_operands(winners.values, weight, None)
    check_device("seed", seed, "winners", values)
    if words is not None:
        check_device("mask", words, "winners", values)
    layer = weight, words, seed, list(wiring), sparse_grad
    if k is None:
        return in_dtype(wide_product(values, winners.indices, None, *layer), dtype)
    values, indices = wide_select(values, winners.indices, k, *layer)
    return Winners(in_dtype(values, dtype), indices, wiring.width)


def _save(ctx: Any, first: Tensor, indices: Tensor, at: Tensor | None, layer: Sequence[Any]) -> None:
    weight, words, seed, ctx.wiring = layer[:4]
    for_weight = weight is not None and ctx.needs_input_grad[3]
    ctx.save_for_backward(first if for_weight else None, indices, at, weight, words, seed)


def _save_product(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _save(ctx, inputs[0], inputs[1], inputs[2], inputs[3:])
    ctx.sparse_grad = inputs[-1]


def _save_selection(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    _save_product(ctx, (*inputs[:2], output[1], *inputs[3:]), output[0])


def _product_backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 8
    values, indices, at, weight, words, seed = ctx.saved_tensors
    wiring = words, seed, ctx.wiring
    for_values, for_weight = ctx.needs_input_grad[0], values is not None
    rows, slots = None, indices
    if for_weight and ctx.sparse_grad:
        rows, slots = distinct_rows(indices, weight.shape[0])
    differentiable = torch.is_grad_enabled()  # these gradients may be differentiated in turn
    grad_values = grad_weight = None
    if for_values and for_weight and not differentiable:
        grad_values, grad_weight = wide_gradients(values, indices, at, grad, weight, *wiring, rows, slots)
    else:
        if for_values:
            grad_values = wide_dots(grad, indices, at, weight, *wiring)
        if rows is not None and differentiable:
            grad_weight = wide_outer(values, indices, at, grad, *wiring, None)[rows]
            grad_weight = grad_weight * (rows.diff(prepend=rows[:1] - 1) != 0)[:, None]
        elif for_weight:
            grad_weight = wide_outer(values, slots, at, grad, *wiring, rows)
    if rows is not None and grad_weight is not None:
        grad_weight = row_sparse(rows, grad_weight, weight.shape[0])
    return grad_values, None, None, grad_weight, None, None, None, None


def _dots_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, indices, at, weight, words, seed = ctx.saved_tensors
    wiring = words, seed, ctx.wiring
    grad_a = wide_product(grad, indices, at, weight, *wiring, False) if ctx.needs_input_grad[0] else None
    grad_weight = None if a is None else wide_outer(grad, indices, at, a, *wiring, None)
    return grad_a, None, None, grad_weight, None, None, None


def _save_outer(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:6])
    ctx.wiring = inputs[6]


def _outer_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    values, indices, at, a, words, seed = ctx.saved_tensors
    layer = grad, words, seed, ctx.wiring
    grad_values = wide_dots(a, indices, at, *layer) if ctx.needs_input_grad[0] else None
    grad_a = wide_product(values, indices, at, *layer, False) if ctx.needs_input_grad[3] else None
    return grad_values, None, None, grad_a, None, None, None, None


def new_product(values: Tensor, at: Tensor | None, wiring: Sequence[int]) -> Tensor:
    return new_output(values, Wiring(*wiring).width if at is None else at.shape[-1])


def new_outer(values: Tensor, wiring: Sequence[int], rows: Tensor | None) -> Tensor:
    sizes = Wiring(*wiring)
    return values.new_empty(sizes.in_features if rows is None else rows.shape[0], sizes.stripes)


# Below, `values` and `indices` (..., k) are the input, `wiring` is a `Wiring`, and `words` are a `BitMask`'s.
# `a` lies on the output side: (..., width) or, with `at`, its entries at those ascending, distinct outputs,
# the others being zero. Without `weight` the weights are seeded. `sparse_grad` changes gradients only.
_WIRING = "Tensor? words, Tensor seed, SymInt[] wiring"

# The layer's outputs, or those `at` some.
wide_product: Op = Op(
    __name__,
    f"wide_product(Tensor values, Tensor indices, Tensor? at, Tensor? weight, {_WIRING}, bool sparse_grad)"
    " -> Tensor",
    lambda values, indices, at, weight, words, seed, wiring, _: new_product(values, at, wiring),
    _save_product,
    _product_backward,
)
# The values and indices of the k largest outputs.
wide_select = Op(
    __name__,
    f"wide_select(Tensor values, Tensor indices, SymInt k, Tensor? weight, {_WIRING}, bool sparse_grad)"
    " -> (Tensor, Tensor)",
    lambda values, indices, k, *_: new_selection(values, k),
    _save_selection,
    _product_backward,
)
# For each of `indices`, the sum over that unit's synapses of weight * a[target].
wide_dots: Op = Op(
    __name__,
    f"wide_dots(Tensor a, Tensor indices, Tensor? at, Tensor? weight, {_WIRING}) -> Tensor",
    lambda a, indices, *_: a.new_empty(indices.shape),
    lambda ctx, inputs, output: _save(ctx, inputs[0], inputs[1], inputs[2], inputs[3:]),
    _dots_backward,
)
# For each synapse, the batch's sum of value * a[target]. With `rows`, which is never differentiated,
# `indices` count in it, and row r of the result is that of unit rows[r].
wide_outer: Op = Op(
    __name__,
    f"wide_outer(Tensor values, Tensor indices, Tensor? at, Tensor a, {_WIRING}, Tensor? rows) -> Tensor",
    lambda values, indices, at, a, words, seed, wiring, rows: new_outer(values, wiring, rows),
    _save_outer,
    _outer_backward,
)
# The dots and the outer product together. `slots` are `indices` as the latter takes them.
wide_gradients = Op(
    __name__,
    f"wide_gradients(Tensor values, Tensor indices, Tensor? at, Tensor a, Tensor weight, {_WIRING}, "
    "Tensor? rows, Tensor slots) -> (Tensor, Tensor)",
    lambda values, indices, at, a, weight, words, seed, wiring, rows, slots: (
        a.new_empty(indices.shape),
        new_outer(values, wiring, rows),
    ),
)
