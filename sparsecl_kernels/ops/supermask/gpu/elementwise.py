"""Weights under one mask."""

import triton.language as tl
from torch import Tensor

from ....runtime.gpu.launch import ceil_div, kernel, rounded
from ....runtime.gpu.primitives import Pointer, Scalar, left_in, load_flags, load_float, program
from ....runtime.op import new_like
from ...masked.gpu import apply_mask

_TILE = 2048


@kernel()
def _threshold(
    out: Pointer, weight: Pointer, scores: Pointer, count: Scalar, threshold: Scalar, TILE: tl.constexpr
) -> None:
    offsets = tl.arange(0, TILE)
    at, inside = program() * TILE + offsets, offsets < left_in(count, program(), TILE)
    dropped = load_float(scores + at, inside) < threshold
    tl.store(out + at, tl.where(dropped, 0.0, load_float(weight + at, inside)), inside)


@kernel()
def _signs(
    out: Pointer, words: Pointer, negative: Pointer, count: Scalar, scale: Scalar, TILE: tl.constexpr
) -> None:
    offsets = tl.arange(0, TILE)[None, :]
    signed = tl.where(load_flags(negative, program(), count, TILE) != 0, -scale, scale)
    kept = tl.where(load_flags(words, program(), count, TILE) != 0, signed, 0.0)
    tl.store(out + program() * TILE + offsets, kept, offsets < left_in(count, program(), TILE))


def supermask(weight: Tensor, scores: Tensor, words: Tensor | None, threshold: float) -> Tensor:
    if words is not None:
        return apply_mask(weight, words, False)
    out, count = new_like(weight), weight.numel()
    tensors = out, weight.contiguous(), scores.contiguous()
    _threshold(ceil_div(count, _TILE), *tensors, count, rounded(threshold, scores.dtype), TILE=_TILE)
    return out


def signed_weight(like: Tensor, words: Tensor, negative: Tensor, count: int, scale: float) -> Tensor:
    out = like.new_empty(count)
    tensors = out, words.contiguous(), negative.contiguous()
    _signs(ceil_div(count, _TILE), *tensors, count, rounded(scale, like.dtype), TILE=_TILE)
    return out
