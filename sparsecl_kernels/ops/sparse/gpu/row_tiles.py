"""SpMM for a large batch: a program walks many rows in step, so that they share activations in cache.

Rows are sorted by length, and entries laid out in jagged diagonals: every row's first, then every row's
second, and so on. A step's entries are then one contiguous load, and skewed rows need no padding.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from ....formats.pattern import index_dtypes
from ....runtime.gpu.launch import ceil_div, kernel
from ....runtime.gpu.primitives import Pointer, Scalar, Tile, program, span
from .matrix import Matrix, coordinates, offsets_of
from .strips import from_strips, to_strips

_STRIP_BYTES = 128  # a cache line
_PACKED = 1024


class Diagonals(NamedTuple):
    order: Tensor  # the rows, longest first
    lengths: Tensor  # in that order
    starts: Tensor  # of each diagonal, and of a few empty ones that the kernel reads ahead
    entry: Tensor  # the row-major position of each entry
    column: Tensor


def _diagonals(col: Tensor, crow: Tensor, columns: int) -> Diagonals:
    row, column = coordinates(col, crow, columns)
    offsets = offsets_of(row, len(crow) - 1)
    longest = min(columns, len(col))
    lengths, order = offsets.diff().clamp_max(longest).sort(descending=True, stable=True)
    longer = len(order) - offsets_of(lengths.flip(0), longest + 6)[1:]
    starts = pad(longer.cumsum(0), (1, 0))
    # Each slot finds its diagonal, and from that its row and entry.
    slot = torch.arange(len(col), device=col.device)
    step = torch.searchsorted(starts, slot, right=True) - 1
    entry = (offsets[order[(slot - starts[step]).clamp_max(len(order) - 1)]] + step).clamp_max(len(col) - 1)
    wide, narrow = index_dtypes(len(col), columns)
    return Diagonals(order.int(), lengths.int(), starts.to(wide), entry.to(wide), column[entry].to(narrow))


@kernel("nnz")
def _pack(
    pairs: Pointer,
    values: Pointer,
    source: Pointer,
    entry: Pointer,
    column: Pointer,
    nnz: Scalar,
    TILE: tl.constexpr,
) -> None:
    """A value and its column in one word, so that a step takes one load and one exchange between threads."""
    slot = span(program(), TILE)
    at = tl.load(entry + slot, slot < nnz, 0)
    if source is not None:
        at = tl.load(source + at)
    bits = tl.load(values + at).to(tl.float32).to(tl.int32, bitcast=True)
    tl.store(pairs + slot, (bits.to(tl.int64) << 32) | tl.load(column + slot, slot < nnz), slot < nnz)


@triton.jit
def _diagonal(pairs: Pointer, start: Scalar, end: Scalar, rank: Tile, columns: Scalar) -> Tile:
    """A row that has ended gets the value 0 and the strips' spare feature."""
    at = start + rank
    return tl.load(pairs + at, at < end, columns)


@triton.jit
def _inputs(strip: Pointer, pair: Tile, SAMPLES: tl.constexpr) -> Tile:
    return tl.load(
        strip + tl.arange(0, SAMPLES)[None, :] + pair[:, None].to(tl.uint32).to(tl.int64) * SAMPLES
    )


@triton.jit
def _value(pair: Tile) -> Tile:
    return (pair[:, None] >> 32).to(tl.int32).to(tl.float32, bitcast=True)


@kernel("rows", "columns")
def _row_tiles(
    out: Pointer,
    x: Pointer,
    pairs: Pointer,
    bias: Pointer,
    order: Pointer,
    lengths: Pointer,
    starts: Pointer,
    rows: Scalar,
    columns: Scalar,
    ROWS: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> None:
    strip, tile = tl.program_id(0) // tl.cdiv(rows, ROWS), tl.program_id(0) % tl.cdiv(rows, ROWS)
    rank, inputs = span(tile, ROWS), x + strip.to(tl.int64) * (columns + 1) * SAMPLES
    sums = tl.zeros((ROWS, SAMPLES), tl.float32)
    middle, end = tl.load(starts + 1), tl.load(starts + 2)
    next_even, next_odd = (
        _diagonal(pairs, 0, middle, rank, columns),
        _diagonal(pairs, middle, end, rank, columns),
    )
    next_middle, next_end = tl.load(starts + 3), tl.load(starts + 4)
    for step in range(0, tl.load(lengths + tile * ROWS), 2):
        even, odd = next_even, next_odd
        next_even = _diagonal(pairs, end, next_middle, rank, columns)
        next_odd = _diagonal(pairs, next_middle, next_end, rank, columns)
        end, next_middle, next_end = next_end, tl.load(starts + step + 5), tl.load(starts + step + 6)
        for_even, for_odd = _inputs(inputs, even, SAMPLES), _inputs(inputs, odd, SAMPLES)
        sums += _value(even) * for_even.to(tl.float32)
        sums += _value(odd) * for_odd.to(tl.float32)
    row = tl.load(order + rank, rank < rows, 0)
    if bias is not None:
        sums += tl.load(bias + row).to(tl.float32)[:, None]
    target = out + (strip.to(tl.int64) * rows + row[:, None]) * SAMPLES + tl.arange(0, SAMPLES)[None, :]
    tl.store(target, sums, (rank < rows)[:, None])


def tile_shape(rows: int, batch: int, element_size: int) -> tuple[int, int]:
    """A program's rows and samples. More rows share more, as long as there are programs enough."""
    samples = _STRIP_BYTES // element_size
    most = 16384 // samples
    return most if ceil_div(rows, most) * ceil_div(batch, samples) >= 128 else most // 8, samples


def spmm(out: Tensor, x: Tensor, values: Tensor, bias: Tensor | None, matrix: Matrix) -> None:
    plan, rows, nnz = matrix.plan(_diagonals), matrix.rows, matrix.nnz
    pairs = values.new_empty(nnz, dtype=torch.int64)
    _pack(ceil_div(nnz, _PACKED), pairs, values, matrix.source, plan.entry, plan.column, nnz, TILE=_PACKED)
    tile, samples = tile_shape(rows, len(x), x.element_size())
    inputs = to_strips(x, samples)
    sums = x.new_empty(len(inputs), rows, samples)
    settings = {"ROWS": tile, "SAMPLES": samples, "num_warps": max(tile * samples // 512, 8)}
    tensors = sums, inputs, pairs, bias, plan.order, plan.lengths, plan.starts
    _row_tiles(len(inputs) * ceil_div(rows, tile), *tensors, rows, matrix.columns, **settings)
    from_strips(sums, out)
