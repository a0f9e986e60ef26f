"""SpMV, for a batch of 1 to 8, which bytes bound: a program streams one compressed row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....runtime.gpu.launch import kernel, tile_for
from ....runtime.gpu.primitives import Pointer, Scalar, Tile, load_float
from .matrix import Matrix, coordinates, row_bounds, within
from .strips import to_strips

LARGEST_BATCH = 8
_ALIGNMENT = 32


@triton.jit
def _entries(values: Pointer, index: Pointer, at: Tile, inside: Tile) -> tuple[Tile, Tile]:
    return tl.load(values + at, inside, 0.0), tl.load(index + at, inside, 0)


@triton.jit
def _terms(x: Pointer, value: Tile, column: Tile, inside: Tile, SAMPLES: tl.constexpr) -> Tile:
    if SAMPLES == 1:
        return value.to(tl.float32) * load_float(x + column, inside)
    else:
        inputs = x + column.to(tl.int64)[:, None] * SAMPLES + tl.arange(0, SAMPLES)[None, :]
        return value.to(tl.float32)[:, None] * load_float(inputs, inside[:, None])


@triton.jit
def _stream(
    x: Pointer,
    values: Pointer,
    index: Pointer,
    count: Scalar,
    columns: Scalar,
    previous: Scalar,
    SAMPLES: tl.constexpr,
    ENTRIES: tl.constexpr,
    VECTOR: tl.constexpr,
) -> Tile:
    """Sums `count` entries. Given the `previous` column, `index` holds the gaps between columns."""
    offsets = tl.arange(0, ENTRIES)
    sums = tl.zeros((ENTRIES // VECTOR,) if SAMPLES == 1 else (ENTRIES, SAMPLES), tl.float32)
    # One sample's plain columns leave too little work to hide the next load behind.
    ahead: tl.constexpr = SAMPLES > 1 or previous is not None
    if ahead:
        next_value, next_index = _entries(values, index, offsets, offsets < count)
    for done in range(0, count, ENTRIES):
        left = count - done
        if ahead:
            value, loaded = next_value, next_index
            next_value, next_index = _entries(
                values + done, index + done, ENTRIES + offsets, offsets < left - ENTRIES
            )
        else:
            value, loaded = _entries(values + done, index + done, offsets, offsets < left)
        column = loaded.to(tl.int32)
        if previous is None:
            column = within(column, columns)
        else:
            previous, column = previous + tl.sum(column), previous + tl.cumsum(column, 0)
        terms = _terms(x, value, column, offsets < left, SAMPLES)
        sums += tl.sum(tl.reshape(terms, (ENTRIES // VECTOR, VECTOR)), 1) if SAMPLES == 1 else terms
    return tl.sum(sums, 0)


@kernel("rows", "nnz", "batch")
def _spmv(
    out: Pointer,
    x: Pointer,
    values: Pointer,
    bias: Pointer,
    crow: Pointer,
    col: Pointer,
    gaps: Pointer,
    origins: Pointer,
    rows: Scalar,
    columns: Scalar,
    nnz: Scalar,
    batch: Scalar,
    SAMPLES: tl.constexpr,
    ENTRIES: tl.constexpr,
    ALIGN: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """Streams whole runs of `ALIGN` entries, `VECTOR` a load. The few at either end of the row go apart."""
    row = tl.program_id(0)
    start, end = row_bounds(crow, row, nnz)
    warms: tl.constexpr = SAMPLES == 1 and gaps is None
    if warms:  # programs bring x into cache between them while they wait for their rows
        touched = load_float(x + (row // 128 * 32 + tl.arange(0, 32)) * 16 % columns, True)
    last = tl.multiple_of(end // ALIGN * ALIGN, VECTOR)
    first = tl.multiple_of(
        tl.minimum(start // ALIGN + (start % ALIGN > 0).to(tl.int32), end // ALIGN) * ALIGN, VECTOR
    )
    lane = tl.arange(0, 2 * ALIGN)
    edge = tl.where(lane < ALIGN, start + lane, tl.maximum(last, start) + lane - ALIGN)
    on_edge = (edge >= start) & (edge < tl.where(lane < ALIGN, first, end))
    edge_value, edge_column = _entries(values, col, edge, on_edge)

    count = (last - first).to(tl.int32)
    if gaps is not None and tl.load(origins + row) >= 0:
        total = _stream(
            x, values + first, gaps + first, count, columns, tl.load(origins + row), SAMPLES, ENTRIES, VECTOR
        )
    else:
        total = _stream(x, values + first, col + first, count, columns, None, SAMPLES, ENTRIES, VECTOR)
    if ALIGN > 1:
        total += tl.sum(_terms(x, edge_value, within(edge_column, columns), on_edge, SAMPLES), 0)
    if warms:  # adds nothing, but an unused load would be removed
        total += tl.sum(tl.where(batch < 0, touched, 0.0))
    if bias is not None:
        total += tl.load(bias + row).to(tl.float32)
    sample = tl.arange(0, SAMPLES)
    tl.store(out + sample.to(tl.int64) * rows + row, total, sample < batch)


def _gap_plan(col: Tensor, crow: Tensor, columns: int) -> tuple[Tensor, Tensor]:
    """A byte an entry: the gap from the column before.

    And for each row, the column that its first aligned gap starts from, or -1 if a gap does not fit a byte.
    """
    row, column = coordinates(col, crow, columns)
    gaps = torch.where(row == row.roll(1), column - column.roll(1), 0)
    gaps[:1] = 0
    first = (-(-crow[:-1].long() // _ALIGNMENT) * _ALIGNMENT).clamp(0, len(col) - 1)
    too_wide = torch.zeros_like(first).index_add_(0, row, ((gaps < 0) | (gaps > 255)).long())
    too_wide += (crow.diff() < 0).any() | (crow[0] != 0) | (crow[-1] != len(col))  # overwritten indices
    return gaps.to(torch.uint8), torch.where(too_wide > 0, -1, column[first] - gaps[first]).int()


def _gaps_pay(matrix: Matrix, x: Tensor) -> bool:
    """They save a quarter of the bytes in half precision: worth their running sum in a large, dense layer."""
    return (
        len(x) == 1
        and x.element_size() == 2
        and matrix.nnz >= max(0.2 * matrix.rows * matrix.columns, 1 << 22)
    )


def spmv(out: Tensor, x: Tensor, values: Tensor, bias: Tensor | None, matrix: Matrix) -> None:
    batch, rows, nnz = x.shape[0], matrix.rows, matrix.nnz
    samples = tile_for(batch, 1, LARGEST_BATCH)
    values = matrix.in_order(values)
    by_gaps = _gaps_pay(matrix, x)
    # Wide loads of entries pay for one sample only: with more, gathering the samples is the work.
    align, vector = (_ALIGNMENT, 8 if by_gaps else 2) if batch == 1 else (1, 1)
    per_warp = 512 // samples
    warps = (
        4 if rows <= 1024 and nnz >= 4 * per_warp * rows else 1
    )  # a warp a row, unless rows are few and long
    _spmv(
        rows,
        *(
            out,
            x.contiguous() if batch == 1 else to_strips(x, samples),
            values,
            bias,
            matrix.crow,
            matrix.col,
        ),
        *(matrix.plan(_gap_plan) if by_gaps else (None, None)),
        *(rows, matrix.columns, nnz, batch),
        SAMPLES=samples,
        ENTRIES=per_warp * warps,
        ALIGN=align,
        VECTOR=vector,
        num_warps=warps,
        # At 64 registers, a multiprocessor holds as many one-warp programs as it can schedule.
        maxnreg=64 if by_gaps and warps == 1 else None,
    )
