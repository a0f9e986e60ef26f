"""SDDMM, `(a.T @ b)[pattern]`: a program takes entries that lie close together, and walks the batch."""

import math

import triton.language as tl
from torch import Tensor

from ....runtime.gpu.launch import ceil_div, kernel, tile_for
from ....runtime.gpu.primitives import Pointer, Scalar, program, span
from .matrix import Matrix, coordinates
from .strips import to_strips

_ENTRIES = 512
SAMPLES = 32


def _patches(col: Tensor, crow: Tensor, columns: int) -> tuple[Tensor, Tensor, Tensor]:
    """Entries by band of rows, then by column, so that a program's entries cover a square."""
    row, column = coordinates(col, crow, columns)
    band = math.ceil(math.sqrt(_ENTRIES * (len(crow) - 1) * columns / len(col)))
    entry = (row // band * columns + column).argsort(stable=True)
    return entry.to(crow.dtype), row[entry].int(), column[entry].int()


@kernel("nnz", "rows", "columns", "strips")
def _sddmm(
    out: Pointer,
    a: Pointer,
    b: Pointer,
    entry: Pointer,
    row: Pointer,
    column: Pointer,
    nnz: Scalar,
    rows: Scalar,
    columns: Scalar,
    strips: Scalar,
    ENTRIES: tl.constexpr,
    SAMPLES: tl.constexpr,
    OFFSET: tl.constexpr,
) -> None:
    slot, sample = span(program(), ENTRIES), tl.arange(0, SAMPLES)[None, :]
    in_a = tl.load(row + slot, slot < nnz, 0).to(OFFSET)[:, None] * SAMPLES + sample
    in_b = tl.load(column + slot, slot < nnz, 0).to(OFFSET)[:, None] * SAMPLES + sample
    sums = tl.zeros((ENTRIES, SAMPLES), tl.float32)
    for _ in range(strips):
        sums += tl.load(a + in_a).to(tl.float32) * tl.load(b + in_b).to(tl.float32)
        a += (rows.to(OFFSET) + 1) * SAMPLES
        b += (columns.to(OFFSET) + 1) * SAMPLES
    tl.store(out + tl.load(entry + slot, slot < nnz), tl.sum(sums, 1), slot < nnz)


def sddmm(out: Tensor, a: Tensor, b: Tensor, matrix: Matrix) -> None:
    samples = tile_for(len(a), 4, SAMPLES)
    a, b = to_strips(a, samples), to_strips(b, samples)
    wide = max(a[0].numel(), b[0].numel()) >= 2**31
    entries = _ENTRIES if matrix.nnz >= 256 * _ENTRIES and samples == SAMPLES else 128
    settings = {"ENTRIES": entries, "SAMPLES": samples, "OFFSET": tl.int64 if wide else tl.int32}
    sizes = matrix.nnz, matrix.rows, matrix.columns, len(a)
    programs = ceil_div(matrix.nnz, entries)
    _sddmm(programs, out, a, b, *matrix.plan(_patches), *sizes, **settings, num_warps=entries // 16)
