"""Exact selection in plain PyTorch.

Elements rank by value, in float32 or wider. NaN ranks above everything, -0.0 equals 0.0, and among equals the
lowest index wins. `boost` multiplies the values first. It is contiguous, of the ranking's dtype, and holds
either one factor for each index of the first competing dimension or, in the shape of `x`, one an element.
"""

import math

import torch
from torch import Tensor

from ...runtime.bits import pack_bits, unpack_bits
from ...runtime.precision import working_dtype


def segment_shape(x: Tensor, start: int, stop: int) -> tuple[int, int, int]:
    """`x` as `(outer, n, inner)`, where the n elements of dimensions `start` to `stop - 1` compete."""
    shape = tuple(x.shape)
    return math.prod(shape[:start]), math.prod(shape[start:stop]), math.prod(shape[stop:])


def _ranks(x: Tensor, boost: Tensor | None, start: int) -> Tensor:
    ranks = x.to(working_dtype(x))
    if boost is None:
        return ranks
    return ranks * (boost.view(-1, *[1] * (x.dim() - start - 1)) if boost.dim() == 1 else boost)


def _largest(ranks: Tensor, k: int) -> Tensor:
    """The indices of the winners along the last dimension."""
    canonical = torch.where(ranks.isnan(), torch.nan, ranks + 0.0)  # a radix sort would tell the signs apart
    return canonical.sort(dim=-1, descending=True, stable=True).indices[..., :k]


def _winning(ranks: Tensor, k: int) -> Tensor:
    return ranks.new_zeros(ranks.shape, dtype=torch.bool).scatter_(-1, _largest(ranks, k), True)


def k_winners(
    x: Tensor, boost: Tensor | None, k: int, start: int, stop: int, relu: bool, count: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The contiguous output, the bits of the elements that it keeps, and the counts.

    The bits are int32 `(outer, word_count(n), inner)`: element `[o, j, i]` is bit `j % 32` of word
    `[o, j // 32, i]`, and spare bits are zero. With `relu`, a winner that is at most 0 is not kept.
    The counts are int64: the positive outputs at each index of dimension `start`, or empty without `count`.
    """
    shape = segment_shape(x, start, stop)
    kept = _winning(_ranks(x, boost, start).reshape(shape).mT, k)
    if relu:
        kept &= ~(x.reshape(shape).mT <= 0)
    out = torch.where(kept.mT.reshape(x.shape), x, 0).contiguous()
    counts = x.new_empty(0, dtype=torch.int64)
    if count:
        counts = (out > 0).view(segment_shape(x, start, start + 1)).sum((0, 2))
    return out, pack_bits(kept.contiguous()).mT.contiguous(), counts


def keep_winners(x: Tensor, bits: Tensor, start: int, stop: int) -> Tensor:
    """`x` where the bits of `k_winners` are set, and 0 elsewhere."""
    kept = unpack_bits(bits.mT, segment_shape(x, start, stop)[1]).mT
    return torch.where(kept.reshape(x.shape), x, 0).contiguous()


def select_winners(x: Tensor, boost: Tensor | None, k: int, relu: bool) -> tuple[Tensor, Tensor]:
    """Values and ascending int64 indices `(..., k)`, along the last dimension."""
    indices = _largest(_ranks(x, boost, x.dim() - 1), k).sort().values.contiguous()
    values = x.gather(-1, indices).contiguous()
    return values.masked_fill(values <= 0, 0) if relu else values, indices


def topk_mask(scores: list[Tensor], k: int, magnitude: bool) -> list[Tensor]:
    """A `BitMask`'s words for each tensor. The tensors rank as if joined, and may differ in dtype."""
    ranks = torch.cat([each.flatten().to(working_dtype(each)) for each in scores])
    kept = _winning(ranks.abs() if magnitude else ranks, k)
    return [pack_bits(part) for part in kept.split([each.numel() for each in scores])]
