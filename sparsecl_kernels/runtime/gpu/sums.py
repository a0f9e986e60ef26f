"""Sums that are split among programs. They are joined in a fixed order, so a call repeats exactly."""

import torch
import triton.language as tl
from torch import Tensor

from .launch import ceil_div, kernel
from .primitives import Pointer, Scalar, program, span

_TILE = 512


@kernel("splits")
def _add_splits(out: Pointer, sums: Pointer, count: Scalar, splits: Scalar, TILE: tl.constexpr) -> None:
    at = span(program(), TILE)
    total = tl.zeros((TILE,), tl.float32)
    for split in tl.range(splits, loop_unroll_factor=4):
        total += tl.load(sums + tl.cast(split, tl.int64) * count + at, at < count)
    tl.store(out + at, total, at < count)


def partial_sums(out: Tensor, splits: int) -> Tensor:
    """Room for each split's share of `out`."""
    return out if splits == 1 else out.new_empty(splits, out.numel(), dtype=torch.float32)


def finish_sums(out: Tensor, sums: Tensor) -> Tensor:
    if sums is not out:
        _add_splits(ceil_div(out.numel(), _TILE), out, sums, out.numel(), len(sums), TILE=_TILE)
    return out
