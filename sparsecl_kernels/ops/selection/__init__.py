"""Exact top-k selection: k-winners activations, and masks of the largest scores."""

from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor

from ...formats.bit_mask import BitMask
from ...formats.winners import Winners
from ...runtime.bits import word_count
from ...runtime.checks import check_device, check_floating, check_integer, check_tensor
from ...runtime.op import Op, new_like
from ...runtime.precision import working_dtype
from .reference import segment_shape


def k_winners(
    x: Tensor,
    k: int,
    *,
    dim: int = -1,
    boost: Tensor | None = None,
    relu: bool = False,
    magnitude: bool = False,
) -> Tensor:
    """`x`, of any shape, with all but exactly its `k` largest entries along `dim` zeroed.

    Entries rank by `x * boost` or, with `magnitude`, by `abs(x) * boost`, where `boost` broadcasts to `x`.
    They keep their own values. NaN ranks highest, and the lowest index wins a tie. With `relu`, negative
    winners become 0. Backward keeps one bit an element.

    >>> sk.functional.k_winners(torch.tensor([1.0, 4.0, 2.0, 3.0]), 2)
    tensor([0., 4., 0., 3.])
    """
    check_floating("x", x)
    dim = _checked_dim(x, dim)
    k = check_integer("k", k, 0, x.shape[dim])
    return compete(x, _signed(_factors(boost, x, dim), x, dim, magnitude), k, dim, dim + 1, relu, False)[0]


def select_winners(
    x: Tensor, k: int, *, boost: Tensor | None = None, relu: bool = False, magnitude: bool = False
) -> Winners:
    """The `k` largest entries along the last dimension of `x`, `(..., width)`, as `Winners`.

    The values and the ascending indices are `(..., k)`. The options and the ranking are those of `k_winners`.

    >>> winners = sk.functional.select_winners(torch.tensor([1.0, 3.0, 2.0, 4.0]), 2)
    >>> winners.values, winners.indices
    (tensor([3., 4.]), tensor([1, 3]))
    """
    check_floating("x", x)
    dim = _checked_dim(x, -1)
    k = check_integer("k", k, 0, x.shape[dim])
    values, indices = _select_winners(x, _signed(_factors(boost, x, dim), x, dim, magnitude), k, bool(relu))
    return Winners(values, indices, x.shape[dim])


@overload
def topk_mask(scores: Tensor, k: int, *, magnitude: bool = False) -> BitMask: ...
@overload
def topk_mask(scores: Sequence[Tensor], k: int, *, magnitude: bool = False) -> list[BitMask]: ...
def topk_mask(
    scores: Tensor | Sequence[Tensor], k: int, *, magnitude: bool = False
) -> BitMask | list[BitMask]:
    """A mask, in the shape of `scores`, of its `k` largest elements or, with `magnitude`, absolute values.

    A list of tensors gives a list of masks with `k` bits set in all; earlier tensors win ties.

    >>> sk.functional.topk_mask(torch.tensor([1.0, -4.0, 2.0]), 1, magnitude=True).to_bool()
    tensor([False,  True, False])
    """
    several = isinstance(scores, list | tuple)
    tensors: list[Any] = list(scores) if several else [scores]
    for each in tensors:
        check_floating("scores", each)
        check_device("scores", each, "the first of them", tensors[0])
    k = check_integer("k", k, 0, sum([each.numel() for each in tensors]))
    if any(each.dtype is torch.float64 for each in tensors):
        tensors = [each.double() for each in tensors]
    words = _topk_mask([each.detach() for each in tensors], k, bool(magnitude)) if tensors else []
    masks = [BitMask(bits, each.shape) for bits, each in zip(words, tensors, strict=True)]
    return masks if several else masks[0]


def compete(
    x: Tensor, factors: Tensor | None, k: int, start: int, stop: int, relu: bool, count: bool
) -> tuple[Tensor, Tensor]:
    """Unchecked k-winners among dimensions `start` to `stop - 1`, with `reference.k_winners`' counts."""
    last = x.dim() - 1
    if start + 1 == stop <= last and not x.is_contiguous() and x.movedim(start, last).is_contiguous():
        # The competitors lie side by side, as channels do in a channels-last image, and stay so.
        if factors is not None and factors.dim() > 1:
            factors = factors.movedim(start, last).contiguous()
        out, _, counts = _k_winners(x.movedim(start, last), factors, k, last, last + 1, bool(relu), count)
        return out.movedim(last, start), counts
    out, _, counts = _k_winners(x, factors, k, start, stop, bool(relu), count)
    return out, counts


def _checked_dim(x: Tensor, dim: int) -> int:
    rank = x.dim()
    if not rank:
        raise ValueError("x must have at least one dimension; got a scalar")
    try:
        return check_integer("dim", dim, -rank, rank - 1) % rank
    except ValueError as error:
        raise IndexError(*error.args) from None


def _factors(boost: Tensor | None, x: Tensor, dim: int) -> Tensor | None:
    """`boost` as the ops take it: one factor for each index of `dim` where that is enough."""
    if boost is None:
        return None
    check_tensor("boost", boost)
    check_device("boost", boost, "x", x)
    if boost.is_complex():
        raise TypeError(f"boost must be real; got {boost.dtype}")
    dtype = working_dtype(x)
    if (
        dim == x.dim() - 1
        and boost.shape == x.shape[-1:]
        and boost.dtype is dtype
        and not boost.requires_grad
    ):
        return boost.contiguous()
    sizes = (1,) * (x.dim() - boost.dim()) + tuple(boost.shape)
    if len(sizes) > x.dim() or any(size != 1 and size != x.shape[at] for at, size in enumerate(sizes)):
        raise ValueError(f"boost must broadcast to x's shape {tuple(x.shape)}; got {tuple(boost.shape)}")
    boost = boost.detach().to(dtype)
    if any(size != 1 for size in sizes[:dim] + sizes[dim + 1 :]):
        return boost.expand(x.shape).contiguous()
    return (boost if boost.shape == (x.shape[dim],) else boost.reshape(-1).expand(x.shape[dim])).contiguous()


def _signed(factors: Tensor | None, x: Tensor, dim: int, magnitude: bool) -> Tensor | None:
    """The factors, times the sign of each element if they are to rank by magnitude."""
    if not magnitude:
        return factors
    signs = x.detach().sign().to(working_dtype(x)).contiguous()
    if factors is None:
        return signs
    return signs * (factors.view(-1, *[1] * (x.dim() - dim - 1)) if factors.dim() == 1 else factors)


def new_k_winners(x: Tensor, start: int, stop: int, count: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The uninitialised outputs of the k-winners op."""
    outer, n, inner = segment_shape(x, start, stop)
    bits = x.new_empty(outer, word_count(n), inner, dtype=torch.int32)
    return new_like(x), bits, x.new_empty(x.shape[start] if count else 0, dtype=torch.int64)


def new_selection(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    values = x.new_empty(*x.shape[:-1], k)
    return values, torch.empty_like(values, dtype=torch.int64)


def new_masks(scores: list[Tensor]) -> list[Tensor]:
    return [each.new_empty(word_count(each.numel()), dtype=torch.int32) for each in scores]


def _save_winners(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1])
    ctx.dims = inputs[3:5]


def _winners_backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    return None if grad is None else _keep_winners(grad, *ctx.saved_tensors, *ctx.dims), *[None] * 6


def _save_bits(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.dims = inputs[2:]


def _keep_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _keep_winners(grad, *ctx.saved_tensors, *ctx.dims), None, None, None


def _save_selection(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, _, _, relu = inputs
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[0] if relu else None, output[1])
    ctx.shape = x.shape


def _selection_backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return None, None, None, None
    rectified, indices = ctx.saved_tensors
    if rectified is not None:
        grad = grad.masked_fill(rectified == 0, 0)
    return grad.new_zeros(ctx.shape).scatter_(-1, indices, grad), None, None, None


_k_winners = Op(
    __name__,
    "k_winners(Tensor x, Tensor? boost, SymInt k, int start, int stop, bool relu, bool count)"
    " -> (Tensor, Tensor, Tensor)",
    lambda x, boost, k, start, stop, relu, count: new_k_winners(x, start, stop, count),
    _save_winners,
    _winners_backward,
)
_keep_winners = Op(
    __name__,
    "keep_winners(Tensor x, Tensor bits, int start, int stop) -> Tensor",
    lambda x, *_: new_like(x),
    _save_bits,
    _keep_backward,
)
_select_winners = Op(
    __name__,
    "select_winners(Tensor x, Tensor? boost, SymInt k, bool relu) -> (Tensor, Tensor)",
    lambda x, boost, k, relu: new_selection(x, k),
    _save_selection,
    _selection_backward,
)
_topk_mask = Op(
    __name__,
    "topk_mask(Tensor[] scores, SymInt k, bool magnitude) -> Tensor[]",
    lambda scores, *_: new_masks(scores),
)
