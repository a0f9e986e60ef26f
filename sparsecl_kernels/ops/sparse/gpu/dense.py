"""Between values and the dense matrix, for the products that cuBLAS does best."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....runtime.bits import count_bits as count_word_bits
from ....runtime.bits import word_count
from ....runtime.gpu.launch import ceil_div, kernel, tile_for
from ....runtime.gpu.primitives import Pointer, Scalar, Tile, count_bits, left_in, program, span
from .matrix import Matrix, coordinates, row_bounds, within


@kernel("nnz")
def _copy_rows(
    dense: Pointer,
    values: Pointer,
    crow: Pointer,
    col: Pointer,
    columns: Scalar,
    nnz: Scalar,
    SCATTER: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, offsets = dense + program() * columns, tl.arange(0, TILE)
    start, end = row_bounds(crow, program(), nnz)
    if SCATTER:  # the cache merges the zeros with the values, so memory is written once
        for first in range(0, columns, TILE):
            tl.store(row + first + offsets, 0.0, offsets < columns - first)
        tl.debug_barrier()
    for done in range(0, end - start, TILE):
        at, inside = start + done + offsets, offsets < end - start - done
        in_row = row + within(tl.load(col + at, inside, 0), columns)
        if SCATTER:
            tl.store(in_row, tl.load(values + at, inside), inside)
        else:
            tl.store(values + at, tl.load(in_row, inside), inside)


@triton.jit
def value_at(values: Pointer, packed: Tile, column: Tile) -> Tile:
    """The element in `column`, given the bitmap's word for it."""
    up_to_own = packed.to(tl.int32) << (31 - column % 32)
    return tl.load(values + ((packed >> 32).to(tl.int32) + count_bits(up_to_own)), up_to_own < 0, 0.0)


@kernel()
def _expand(dense: Pointer, values: Pointer, bitmap: Pointer, columns: Scalar, TILE: tl.constexpr) -> None:
    words, tiles = tl.cdiv(columns, 32), tl.cdiv(columns, TILE)
    row, tile = program() // tiles, program() % tiles
    word, offsets = span(tile, TILE // 32)[None, :], tl.arange(0, TILE)[None, :]
    by_word = tl.load(bitmap + row * words + word, word < words, 0)[:, :, None]
    packed = tl.reshape(tl.broadcast_to(by_word, (1, TILE // 32, 32)), (1, TILE))
    value = value_at(values, packed, offsets)
    tl.store(dense + row * columns + tile * TILE + offsets, value, offsets < left_in(columns, tile, TILE))


def _bitmap(col: Tensor, crow: Tensor, columns: int) -> Tensor:
    """An int64 for each 32 columns of a row: their bits below, and above, the last entry before them."""
    row, column = coordinates(col, crow, columns)
    words = word_count(columns)
    bits = col.new_zeros((len(crow) - 1) * words, dtype=torch.int32)
    bits.index_add_(0, row * words + (column >> 5), 1 << (column & 31).int())
    counts = count_word_bits(bits)
    return (counts.cumsum(0) - counts - 1) << 32 | bits.long() & 0xFFFFFFFF


def bitmap_of(matrix: Matrix) -> Tensor:
    return matrix.plan(_bitmap)


def _launch_rows(dense: Tensor, values: Tensor, matrix: Matrix, scatter: bool) -> None:
    tile = tile_for(matrix.columns if scatter else matrix.nnz // matrix.rows, 256, 2048)
    tensors = dense, values, matrix.crow, matrix.col
    settings = {"SCATTER": scatter, "TILE": tile, "num_warps": max(1, tile // (256 if scatter else 512))}
    _copy_rows(matrix.rows, *tensors, matrix.columns, matrix.nnz, **settings)


def _bitmap_pays(matrix: Matrix) -> bool:
    """At two bits an element it is less to read than the columns, and worth planning for a large layer."""
    return max(matrix.rows * matrix.columns // 8, 1 << 20) < matrix.nnz < 2**31


def scatter(values: Tensor, matrix: Matrix) -> Tensor:
    rows, columns = matrix.rows, matrix.columns
    if not matrix.nnz or not rows * columns:
        return values.new_zeros(rows, columns)
    dense = values.new_empty(rows, columns)
    if _bitmap_pays(matrix):
        tile = tile_for(columns, 512, 2048)
        _expand(rows * ceil_div(columns, tile), dense, values, bitmap_of(matrix), columns, TILE=tile)
    else:
        _launch_rows(dense, values, matrix, True)
    return dense


def gather(out: Tensor, dense: Tensor, matrix: Matrix) -> None:
    if matrix.nnz and dense.numel():
        _launch_rows(dense.contiguous(), out, matrix, False)
