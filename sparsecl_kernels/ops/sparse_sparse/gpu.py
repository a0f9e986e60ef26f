"""`Winners` times a sparse weight in Triton. Few winners read their own rows, and many a dense table."""

import triton.language as tl
from torch import Tensor

from ...runtime.gpu.cards import card_of
from ...runtime.gpu.costs import dense_microseconds, precision_of
from ...runtime.gpu.launch import ceil_div, kernel
from ...runtime.gpu.primitives import Pointer, Scalar, load_float, program, span
from ...runtime.gpu.proven import may_run
from ...runtime.op import contiguous, new_like
from ..products import new_output
from ..sparse.gpu.dense import bitmap_of, value_at
from ..sparse.gpu.matrix import Matrix, row_bounds, within
from ..winners.gpu.indices import buckets, load_bucketed, load_units
from . import reference

_COLUMNS = 128


@kernel("k", "units")
def _sum_sparse_rows(
    out: Pointer,
    active: Pointer,
    indices: Pointer,
    values: Pointer,
    bitmap: Pointer,
    bias: Pointer,
    k: Scalar,
    units: Scalar,
    columns: Scalar,
    WINNERS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each output finds its own terms in the bitmap, so sums need no atomics and keep their order."""
    sample, tile = program() // tl.cdiv(columns, COLUMNS), program() % tl.cdiv(columns, COLUMNS)
    column = span(tile.to(tl.int32), COLUMNS)[None, :]
    sums = tl.zeros((WINNERS, COLUMNS), tl.float32)
    for done in range(0, k, WINNERS):
        place = done + tl.arange(0, WINNERS)[:, None]
        unit, spoilt = load_units(indices + sample * k + place, place < k, units)
        packed = tl.load(
            bitmap + unit * tl.cdiv(columns, 32) + column // 32, (place < k) & (column < columns), 0
        )
        factor = load_float(active + sample * k + place, place < k) + spoilt
        sums += factor * value_at(values, packed, column).to(tl.float32)
    total = tl.sum(sums, 0, keep_dims=True)
    if bias is not None:
        total += load_float(bias + column, column < columns)
    tl.store(out + sample * columns + column, total, column < columns)


@kernel("k", "units", "nnz")
def _dot_sparse_rows(
    out: Pointer,
    grad: Pointer,
    indices: Pointer,
    values: Pointer,
    crow: Pointer,
    col: Pointer,
    k: Scalar,
    units: Scalar,
    columns: Scalar,
    nnz: Scalar,
    ENTRIES: tl.constexpr,
) -> None:
    """A winner's gradient: its row of the weight times its sample's row of `grad`."""
    unit, spoilt = load_units(indices + program(), True, units)
    start, end = row_bounds(crow, unit, nnz)
    sums, offsets = tl.zeros((ENTRIES,), tl.float32), tl.arange(0, ENTRIES)
    for done in range(0, end - start, ENTRIES):
        at, inside = start + done + offsets, offsets < end - start - done
        column = within(tl.load(col + at, inside, 0), columns)
        sums += load_float(values + at, inside) * load_float(grad + program() // k * columns + column, inside)
    tl.store(out + program(), tl.sum(sums) + spoilt)


@kernel("k", "units", "nnz")
def _sum_sparse_buckets(
    out: Pointer,
    grad: Pointer,
    active: Pointer,
    indices: Pointer,
    starts: Pointer,
    order: Pointer,
    crow: Pointer,
    col: Pointer,
    k: Scalar,
    units: Scalar,
    columns: Scalar,
    nnz: Scalar,
    WINNERS: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:
    """The gradient of a unit's values, from the samples in which it won."""
    start, end = row_bounds(crow, program(), nnz)
    first, last = tl.load(starts + program()), tl.load(starts + program() + 1)
    offsets = tl.arange(0, ENTRIES)[None, :]
    for done in range(0, end - start, ENTRIES):
        at, inside = start + done + offsets, offsets < end - start - done
        column = within(tl.load(col + at, inside, 0), columns)
        sums = tl.zeros((WINNERS, ENTRIES), tl.float32)
        for taken in range(first, last, WINNERS):
            slot = taken + tl.arange(0, WINNERS)[:, None]
            winner, factor = load_bucketed(active, indices, order + slot, slot < last, units)
            sums += factor * load_float(grad + winner // k * columns + column, inside & (slot < last))
        tl.store(out + at, tl.sum(sums, 0, keep_dims=True), inside)


def _reads_rows(active: Tensor, matrix: Matrix) -> bool:
    """Whether that is sooner done than to write the dense table and multiply by it."""
    if not (active.numel() and 0 < matrix.nnz < 2**31):
        return False
    card, batch = card_of(active.get_device()), active.numel() // active.shape[-1]
    writing = matrix.rows * matrix.columns * active.element_size() / card.memory_bytes
    multiplying = dense_microseconds(card, batch, matrix.rows, matrix.columns, precision_of(active.dtype))
    quicker = 4 * active.numel() * matrix.columns / card.cache_bytes < writing + multiplying
    return quicker and may_run(_sum_sparse_rows.name, _dot_sparse_rows.name, _sum_sparse_buckets.name)


def fanout_product(
    active: Tensor,
    indices: Tensor,
    values: Tensor,
    crow: Tensor,
    col: Tensor,
    bias: Tensor | None,
    columns: int,
) -> Tensor:
    matrix = Matrix(crow, col, columns)
    if not _reads_rows(active, matrix):
        return reference.fanout_product(active, indices, values, crow, col, bias, columns)
    out, k = new_output(active, columns), active.shape[-1]
    inputs = (
        active.contiguous(),
        indices.contiguous(),
        values.contiguous(),
        bitmap_of(matrix),
        contiguous(bias),
    )
    programs = active.numel() // k * ceil_div(columns, _COLUMNS)
    _sum_sparse_rows(programs, out, *inputs, k, matrix.rows, columns, WINNERS=8, COLUMNS=_COLUMNS)
    return out


def fanout_product_backward(
    grad: Tensor, active: Tensor, indices: Tensor, values: Tensor, crow: Tensor, col: Tensor
) -> tuple[Tensor, Tensor]:
    matrix = Matrix(crow, col, grad.shape[-1])
    if not _reads_rows(active, matrix):
        return reference.fanout_product_backward(grad, active, indices, values, crow, col)
    grad, active, indices, values = (each.contiguous() for each in (grad, active, indices, values))
    grad_active, grad_values = new_like(active), new_like(values)
    shared = crow, col, active.shape[-1], matrix.rows, matrix.columns, matrix.nnz
    _dot_sparse_rows(active.numel(), grad_active, grad, indices, values, *shared, ENTRIES=256, num_warps=1)
    by_unit = buckets(indices, matrix.rows)
    _sum_sparse_buckets(
        matrix.rows, grad_values, grad, active, indices, *by_unit, *shared, WINNERS=4, ENTRIES=256
    )
    return grad_active, grad_values
