"""Regrowth in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...formats.pattern import Pattern
from ...runtime.gpu.launch import ceil_div, dot_precision, kernel
from ...runtime.gpu.primitives import Pointer, Scalar, Tile, dot, program, span
from ...runtime.gpu.proven import may_run
from . import new_indices, reference
from .shuffle import ROUNDS, half_widths
from .strips import as_indices, largest, strips_of

_SIDE, _DRAWS = 64, 256


@kernel("batch", "top", "height")
def _filter_gradients(
    magnitudes: Pointer,
    positions: Pointer,
    count: Pointer,
    threshold: Pointer,
    x: Pointer,
    grad: Pointer,
    batch: Scalar,
    top: Scalar,
    height: Scalar,
    rows: Scalar,
    columns: Scalar,
    SIDE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Appends the gradients of a strip of rows that beat the threshold, in any order. No other is stored."""
    across = tl.cdiv(columns, SIDE)
    row, column = span(program() // across, SIDE)[:, None], span(program() % across, SIDE)[None, :]
    tile = tl.zeros((SIDE, SIDE), tl.float32)
    for step in range(tl.cdiv(batch, 32)):
        sample = span(tl.cast(step, tl.int64), 32)
        grads = tl.load(
            grad + sample[None, :] * rows + top + row, (sample[None, :] < batch) & (row < height), 0.0
        )
        inputs = tl.load(
            x + sample[:, None] * columns + column, (sample[:, None] < batch) & (column < columns), 0.0
        )
        tile = dot(grads, inputs, tile, PRECISION)
    tile = tl.abs(tile)
    passed = (~(tile <= tl.load(threshold)) & (row < height) & (column < columns)).to(tl.int32)  # NaN passes
    by_row = tl.sum(passed, 1)
    if tl.sum(by_row) > 0:
        above = tl.atomic_add(count, tl.sum(by_row)) + tl.cumsum(by_row, 0) - by_row
        at = above[:, None] + tl.cumsum(passed, 1) - 1
        tl.store(magnitudes + at, tile, passed != 0)
        tl.store(positions + at, row * columns + column, passed != 0)


def filter_strip(x: Tensor, grad: Tensor, rows: slice, threshold: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The magnitudes that pass, their positions in the strip, and how many of each have been written."""
    (batch, columns), height = x.shape, rows.stop - rows.start
    lists = (x.new_empty(height * columns, dtype=dtype) for dtype in (torch.float32, torch.int64))
    magnitudes, positions, count = *lists, x.new_zeros((), dtype=torch.int32)
    programs = ceil_div(height, _SIDE) * ceil_div(columns, _SIDE)
    sizes = batch, rows.start, height, grad.shape[1], columns
    settings = {"SIDE": _SIDE, "PRECISION": dot_precision(x.dtype), "num_warps": 8}
    _filter_gradients(programs, magnitudes, positions, count, threshold, x, grad, *sizes, **settings)
    return magnitudes, positions, count


def topk_gradient(x: Tensor, grad: Tensor, crow: Tensor, col: Tensor, k: int) -> Tensor:
    if not (k and may_run(_filter_gradients.name)):
        return reference.topk_gradient(x, grad, crow, col, k)
    x, grad, columns = x.contiguous(), grad.contiguous(), x.shape[1]
    best, places = x.new_empty(0, dtype=torch.float32), x.new_empty(0, dtype=torch.int64)
    threshold = best.new_full((), -1)
    for rows, present in strips_of(Pattern(crow, col, (grad.shape[1], columns)), k):
        magnitudes, positions, count = filter_strip(x, grad, rows, threshold)
        positions, order = positions[: int(count)].sort()
        absent = torch.isin(positions, present, assume_unique=True, invert=True)
        best = torch.cat([best, magnitudes[order[absent]]])
        places = torch.cat([places, positions[absent] + rows.start * columns])
        chosen = largest(best, k)
        best, places = best[chosen], places[chosen]
        if len(best) == k:
            threshold = best.nan_to_num(torch.inf, torch.inf).min()
    return as_indices(places, columns)


@triton.jit
def _mixed(words: Tile) -> Tile:
    words = (words ^ (words >> 16)) * 0x21F0AAAD
    words = (words ^ (words >> 15)) * 0x735A2D97
    return words ^ (words >> 15)


@kernel("k", "absent", "nnz", "rows", "columns", "low_bits", "high_bits", "row_steps", "entry_steps")
def _draw(
    out: Pointer,
    keys: Pointer,
    crow: Pointer,
    col: Pointer,
    k: Scalar,
    absent: Scalar,
    nnz: Scalar,
    rows: Scalar,
    columns: Scalar,
    low_bits: Scalar,
    high_bits: Scalar,
    row_steps: Scalar,
    entry_steps: Scalar,
    ROUNDS: tl.constexpr,
    DRAWS: tl.constexpr,
) -> None:
    """Shuffles as `shuffle.py` does, then finds each rank's row and column by binary search."""
    draw, one = span(program(), DRAWS), tl.full((), 1, tl.int64)
    low_mask, high_mask = ((one << low_bits) - 1).to(tl.uint32), ((one << high_bits) - 1).to(tl.uint32)
    rank, walking = draw, draw < k
    while tl.max(walking.to(tl.int32)) > 0:
        low, high = rank.to(tl.uint32) & low_mask, (rank >> low_bits).to(tl.uint32)
        for pair in tl.static_range(ROUNDS // 2):
            low ^= _mixed(high ^ tl.load(keys + 2 * pair).to(tl.uint32)) & low_mask
            high ^= _mixed(low ^ tl.load(keys + 2 * pair + 1).to(tl.uint32)) & high_mask
        rank = tl.where(walking, (high.to(tl.int64) << low_bits) | low.to(tl.int64), rank)
        walking &= rank >= absent

    row = draw * 0
    for step in range(row_steps):
        later = tl.minimum(row + (one << (row_steps - 1 - step)), rows - 1)
        row = tl.where(later * columns - tl.load(crow + later) <= rank, later, row)
    start, end = tl.maximum(tl.load(crow + row), 0), tl.minimum(tl.load(crow + row + 1), nnz)
    rank -= row * columns - start
    before = draw * 0
    for step in range(entry_steps):
        last = before + (one << (entry_steps - 1 - step)) - 1
        inside = start + last < end
        before = tl.where(inside & (tl.load(col + start + last, inside, 0) - last <= rank), last + 1, before)
    tl.store(out + draw, row, draw < k)
    tl.store(out + k + draw, rank + before, draw < k)


def random_absent(keys: Tensor, crow: Tensor, col: Tensor, columns: int, k: int) -> Tensor:
    if not may_run(_draw.name):
        return reference.random_absent(keys, crow, col, columns, k)
    out, rows, nnz = new_indices(keys, k), len(crow) - 1, len(col)
    absent, steps = rows * columns - nnz, (rows.bit_length(), min(columns, nnz).bit_length())
    tensors = out, keys.contiguous().view(ROUNDS), crow.contiguous(), col.contiguous()
    sizes = k, absent, nnz, rows, columns, *half_widths(absent), *steps
    _draw(ceil_div(k, _DRAWS), *tensors, *sizes, ROUNDS=ROUNDS, DRAWS=_DRAWS)
    return out
