"""SpMM for a middling batch: neighbouring rows advance in step, and share activations in cache."""

import triton
import triton.language as tl
from torch import Tensor

from ....runtime.gpu.launch import ceil_div, kernel, tile_for
from ....runtime.gpu.primitives import Pointer, Scalar, Source, Tile, load_float, program, span
from ....runtime.gpu.proven import may_run
from .matrix import Matrix, row_bounds, within
from .strips import to_strips

MOST_SAMPLES = 64  # that a program takes
_SUMS = 8192  # that a program keeps
_LOADS = tl.constexpr(4)  # that a thread has in flight


@triton.jit
def _entries(values: Pointer, col: Pointer, at: Tile, left: Tile, LANES: tl.constexpr) -> Source:
    loaded = ()
    for load in tl.static_range(_LOADS):
        inside = load * LANES < left
        loaded += (
            (tl.load(values + at + load * LANES, inside, 0.0), tl.load(col + at + load * LANES, inside, 0)),
        )
    return loaded


@kernel("rows", "columns", "nnz", "batch")
def _row_groups(
    out: Pointer,
    x: Pointer,
    values: Pointer,
    bias: Pointer,
    crow: Pointer,
    col: Pointer,
    rows: Scalar,
    columns: Scalar,
    nnz: Scalar,
    batch: Scalar,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> None:
    """Each row's entries are dealt out among `LANES` running sums."""
    strip, group = program() // tl.cdiv(rows, ROWS), program() % tl.cdiv(rows, ROWS)
    slot, sample = tl.arange(0, ROWS * LANES), tl.arange(0, SAMPLES)[None, :]
    x += strip * (columns.to(tl.int64) + 1) * SAMPLES
    start, end = row_bounds(crow, tl.minimum(group * ROWS + slot // LANES, rows - 1), nnz)
    at, left = start + slot % LANES, (end - start).to(tl.int32) - slot % LANES
    sums = tl.zeros((ROWS * LANES, SAMPLES), tl.float32)
    ahead = _entries(values, col, at, left, LANES)
    for _ in range(0, tl.max(left), _LOADS * LANES):
        entries, at, left = ahead, at + _LOADS * LANES, left - _LOADS * LANES
        ahead, inputs = _entries(values, col, at, left, LANES), ()
        for load in tl.static_range(_LOADS):
            inputs += (
                tl.load(x + within(entries[load][1], columns).to(tl.int64)[:, None] * SAMPLES + sample),
            )
        for load in tl.static_range(_LOADS):
            sums += entries[load][0].to(tl.float32)[:, None] * inputs[load].to(tl.float32)
    row, total = span(group, ROWS)[:, None], tl.sum(tl.reshape(sums, (ROWS, LANES, SAMPLES)), 1)
    if bias is not None:
        total += load_float(bias + row, row < rows)
    in_batch = span(strip, SAMPLES)[None, :]
    tl.store(out + in_batch * rows + row, total, (row < rows) & (in_batch < batch))


def _tile_shape(rows: int, batch: int) -> tuple[int, int]:
    """A program's rows and samples: as many rows as leave every multiprocessor a program."""
    samples = tile_for(batch, 16, MOST_SAMPLES)
    return tile_for(rows * ceil_div(batch, samples) // 192, 8, 64), samples


def takes(batch: int) -> bool:
    return batch <= MOST_SAMPLES or may_run("sparse.row_groups in strips")


def spmm(out: Tensor, x: Tensor, values: Tensor, bias: Tensor | None, matrix: Matrix) -> None:
    together, samples = _tile_shape(matrix.rows, len(x))
    _row_groups(
        ceil_div(len(x), samples) * ceil_div(matrix.rows, together),
        *(out, to_strips(x, samples), matrix.in_order(values), bias, matrix.crow, matrix.col),
        *(matrix.rows, matrix.columns, matrix.nnz, len(x)),
        ROWS=together,
        LANES=_SUMS // (together * samples),
        SAMPLES=samples,
        num_warps=32,
    )
