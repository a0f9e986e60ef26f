"""Supermasks, their superposition and products straight from their bits, in plain PyTorch.

`words` are a `BitMask`'s, and `stack` is a `MaskStack`'s `(tasks, words)`.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...runtime.bits import unpack_bits
from ...runtime.precision import working_dtype
from .rebuilt import score_gradient as score_gradient
from .rebuilt import scored_product as scored_product
from .rebuilt import signed_transposed as signed_transposed

_UNPACKED_AT_ONCE = 1 << 22


def _unpacked(stack: Tensor, count: int) -> Iterator[tuple[slice, Tensor]]:
    """A few tasks at a time, with their masks as bool `(tasks, count)`."""
    step = max(1, _UNPACKED_AT_ONCE // max(count, 1))
    for first in range(0, len(stack), step):
        yield slice(first, first + step), unpack_bits(stack[first : first + step], count)


def _product(left: Tensor, right: Tensor) -> Tensor:
    out = left.new_empty(0)
    return torch.matmul(left, right, out=out)


def supermask(weight: Tensor, scores: Tensor, words: Tensor | None, threshold: float) -> Tensor:
    """`weight` under `words` or, without them, where `scores` is not below `threshold`.

    When read, `scores` has `weight`'s dtype, and `threshold` is rounded to that. NaN is below nothing.
    """
    dropped = scores < threshold if words is None else ~unpack_bits(words, weight.numel()).view(weight.shape)
    return weight.masked_fill(dropped, 0).contiguous()


def superpose(weight: Tensor, stack: Tensor, alpha: Tensor) -> Tensor:
    """`weight * sum(alpha[t] * mask[t])`, and 0 where that sum is. `alpha` has `working_dtype(weight)`."""
    mixed = alpha.new_zeros(weight.numel())
    for tasks, masks in _unpacked(stack, weight.numel()):
        mixed += torch.where(masks, alpha[tasks, None], 0).sum(0)
    mixed = mixed.view(weight.shape)
    return (weight * mixed).masked_fill(mixed == 0, 0).to(weight.dtype).contiguous()


def masked_sums(weight: Tensor, grad: Tensor, stack: Tensor) -> Tensor:
    """The sum of `weight * grad` under each mask: `(tasks,)` in `working_dtype`. The two are of one kind."""
    terms = (weight.to(working_dtype(weight)) * grad).flatten()
    sums = terms.new_empty(len(stack))
    for tasks, masks in _unpacked(stack, len(terms)):
        sums[tasks] = torch.where(masks, terms, 0).sum(1)
    return sums


def signed_weight(like: Tensor, words: Tensor, negative: Tensor, count: int, scale: float) -> Tensor:
    """`(count,)` in `like`'s dtype: 0 off the mask, else `scale`, negated where `negative` is set."""
    magnitude = like.new_full((), scale)
    signed = torch.where(unpack_bits(negative, count), -magnitude, magnitude)
    return signed.masked_fill(~unpack_bits(words, count), 0)


def signed_linear(x: Tensor, words: Tensor, negative: Tensor, outputs: int, scale: float) -> Tensor:
    """`x` `(..., inputs)` times the `signed_weight` `(outputs, inputs)`, made in x's dtype."""
    weight = signed_weight(x, words, negative, outputs * x.shape[-1], scale).view(outputs, x.shape[-1])
    return _product(x.to(working_dtype(x)), weight.to(working_dtype(x)).t()).to(x.dtype).contiguous()


def stacked_linear(x: Tensor, weight: Tensor, stack: Tensor) -> Tensor:
    """`x` times `weight` `(outputs, inputs)` under each mask: `(batch, outputs, tasks)`.

    `x` has `weight`'s dtype and is `(batch, inputs)` for all tasks, or `(batch, inputs, tasks)`. Tasks come
    last because they are the long axis: the batch is a few samples.
    """
    wide = working_dtype(x)
    out = x.new_empty(len(x), len(weight), len(stack))
    for tasks, masks in _unpacked(stack, weight.numel()):
        weights = torch.where(masks.view(len(masks), *weight.shape), weight.to(wide), 0)
        columns = x.t() if x.dim() == 2 else x[..., tasks].permute(2, 1, 0)
        out[..., tasks] = _product(weights, columns.to(wide)).permute(2, 1, 0)
    return out
