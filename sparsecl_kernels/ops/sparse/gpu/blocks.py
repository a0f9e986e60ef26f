"""Block patterns on tensor cores. Values stay row-major, so a block's rows lie one row's length apart."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from ....runtime.gpu.launch import ceil_div, dot_precision, kernel, tile_for
from ....runtime.gpu.primitives import Pointer, Scalar, Tile, dot, program, span
from .matrix import Matrix, offsets_of

SMALLEST_SIDE = 16  # of what `tl.dot` multiplies
_LISTED = tl.constexpr(32)


def tile_of(block_rows: int, block_columns: int, element_size: int) -> tuple[int, int]:
    """The largest tiles that fit in registers and divide the blocks."""
    largest = 128 // element_size
    return math.gcd(block_rows, largest), math.gcd(block_columns, largest)


class Pieces(NamedTuple):
    """Each band of rows cut into runs of entries. Spare pieces at the end have no entries."""

    band: Tensor
    first: Tensor  # the position of the piece's first value
    stride: Tensor  # the length of the band's rows
    left: Tensor  # entries from the piece's first to the end of the row


def _pieces(col: Tensor, crow: Tensor, columns: int, height: int, width: int) -> Pieces:
    rows, nnz = len(crow) - 1, len(col)
    top = torch.arange(0, rows, height, device=col.device)
    start = crow[top].long().clamp(0, nnz)
    stride = (crow[top + 1] - start).clamp_min(0).minimum((nnz - start) // (rows - top).clamp_max(height))
    ends = ((stride + width - 1) // width).cumsum(0)
    # Their number is not known without a synchronisation, but this bounds it.
    most = nnz // (height * width) + len(top) + ceil_div(columns, width)
    piece = torch.arange(most, device=col.device)
    band = torch.searchsorted(ends, piece, right=True)
    spare, band = band == len(top), band.clamp_max(len(top) - 1)
    skipped = (piece - pad(ends, (1, 0))[band]).masked_fill(spare, 0) * width
    left = (stride[band] - skipped).masked_fill(spare, 0)
    return Pieces(band.int(), start[band] + skipped, stride[band].int(), left.int())


def _lists(
    col: Tensor, crow: Tensor, columns: int, height: int, width: int, transposed: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each output tile's run of blocks: offsets, then each block's input tile, first value and stride."""
    band, first, stride, left = _pieces(col, crow, columns, height, width)
    across = col[first.clamp_max(len(col) - 1)].long().clamp(0, columns - 1) // width
    outputs = ceil_div(columns, width) if transposed else ceil_div(len(crow) - 1, height)
    target, source = (across, band) if transposed else (band, across)
    whole = left >= (columns - across * width).clamp_max(width)
    target, order = target.long().masked_fill(~whole, outputs).sort(stable=True)
    return offsets_of(target, outputs).int(), source[order].int(), first[order].to(crow.dtype), stride[order]


@triton.jit
def _pick(listed: Tile, index: Scalar) -> Scalar:
    return tl.sum(tl.where(tl.arange(0, _LISTED) == index, listed, 0))


@kernel("batch")
def _block_spmm(
    out: Pointer,
    x: Pointer,
    values: Pointer,
    bias: Pointer,
    offsets: Pointer,
    sources: Pointer,
    firsts: Pointer,
    strides: Pointer,
    batch: Scalar,
    inputs: Scalar,
    outputs: Scalar,
    TRANSPOSED: tl.constexpr,
    ALIGN: tl.constexpr,
    SAMPLES: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    tile, sample = (
        program() % tl.cdiv(outputs, OUTPUTS),
        span(program() // tl.cdiv(outputs, OUTPUTS), SAMPLES),
    )
    i, o = tl.arange(0, INPUTS), tl.arange(0, OUTPUTS)
    is_output = span(tile, OUTPUTS) < outputs
    samples = x + tl.minimum(sample, batch - 1)[:, None] * inputs + i[None, :]
    sums = tl.zeros((SAMPLES, OUTPUTS), tl.float32)
    end = tl.load(offsets + tile + 1)
    for begin in range(tl.load(offsets + tile), end, _LISTED):
        # With the list in registers, the loads of the next blocks wait on nothing.
        at = begin + tl.arange(0, _LISTED)
        listed = (
            tl.load(sources + at, at < end),
            tl.load(firsts + at, at < end),
            tl.load(strides + at, at < end),
        )
        for index in range(tl.minimum(end - begin, _LISTED)):
            feature = _pick(listed[0], index) * INPUTS
            first, stride = _pick(listed[1], index) // ALIGN * ALIGN, _pick(listed[2], index) // ALIGN * ALIGN
            is_input = feature + i < inputs
            within = i[:, None] * stride + o[None, :] if TRANSPOSED else o[None, :] * stride + i[:, None]
            block = tl.load(values + first + within, is_input[:, None] & is_output[None, :], 0.0)
            sums = dot(tl.load(samples + feature, is_input[None, :], 0.0), block, sums, PRECISION)
    if bias is not None:
        sums += tl.load(bias + span(tile, OUTPUTS), is_output).to(tl.float32)[None, :]
    target = out + sample[:, None] * outputs + span(tile, OUTPUTS)[None, :]
    tl.store(target, sums, (sample < batch)[:, None] & is_output[None, :])


@kernel("batch")
def _block_sddmm(
    out: Pointer,
    a: Pointer,
    b: Pointer,
    col: Pointer,
    bands: Pointer,
    firsts: Pointer,
    strides: Pointer,
    lefts: Pointer,
    batch: Scalar,
    rows: Scalar,
    columns: Scalar,
    ALIGN: tl.constexpr,
    SAMPLES: tl.constexpr,
    ROWS: tl.constexpr,
    ENTRIES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Several blocks of a band at once, so that they share the loads of `a`."""
    left = tl.load(lefts + program()) // ALIGN * ALIGN
    if left > 0:
        first, stride = (
            tl.load(firsts + program()) // ALIGN * ALIGN,
            tl.load(strides + program()) // ALIGN * ALIGN,
        )
        row, entry = span(tl.load(bands + program()), ROWS)[:, None], tl.arange(0, ENTRIES)
        aligned = tl.load(col + first + entry // ALIGN * ALIGN, entry < left, 0).to(tl.int32)
        column = tl.minimum(tl.maximum(aligned, 0), columns - 1) // ALIGN * ALIGN + entry % ALIGN
        column = tl.max_contiguous(tl.multiple_of(column, ALIGN), ALIGN)[None, :]
        sample = tl.arange(0, SAMPLES)
        from_a, from_b = (
            a + sample[None, :].to(tl.int64) * rows + row,
            b + sample[:, None].to(tl.int64) * columns + column,
        )
        sums = tl.zeros((ROWS, ENTRIES), tl.float32)
        for done in range(0, batch, SAMPLES):
            real = sample < batch - done
            left_side = tl.load(from_a, real[None, :] & (row < rows), 0.0)
            sums = dot(
                left_side, tl.load(from_b, real[:, None] & (entry < left)[None, :], 0.0), sums, PRECISION
            )
            from_a += SAMPLES * tl.cast(rows, tl.int64)
            from_b += SAMPLES * tl.cast(columns, tl.int64)
        target = out + first + tl.arange(0, ROWS)[:, None].to(tl.int64) * stride + entry[None, :]
        tl.store(target, sums, (row < rows) & (entry < left)[None, :])


def _alignment(matrix: Matrix) -> int:
    """What every row's start and length are multiples of, as far as wide loads care."""
    return 16 if matrix.columns % 16 == 0 else 1


def _is_fast(x: Tensor, matrix: Matrix) -> bool:
    """Large tiles fit in registers and shared memory only for aligned half precision."""
    return x.element_size() == 2 and matrix.columns % 16 == 0 and matrix.rows % 16 == 0


def spmm(
    out: Tensor,
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    matrix: Matrix,
    tile: tuple[int, int],
    transposed: bool,
) -> None:
    (batch, inputs), outputs = x.shape, out.shape[1]
    tile_outputs, tile_inputs = tile[::-1] if transposed else tile
    across = ceil_div(outputs, tile_outputs)
    samples = 256 if _is_fast(x, matrix) and batch * across >= 256 * 256 else 64
    _block_spmm(
        across * ceil_div(batch, samples),
        *(out, x.contiguous(), values, bias, *matrix.plan(_lists, *tile, transposed), batch, inputs, outputs),
        TRANSPOSED=transposed,
        ALIGN=_alignment(matrix),
        SAMPLES=samples,
        INPUTS=tile_inputs,
        OUTPUTS=tile_outputs,
        PRECISION=dot_precision(x.dtype),
        num_warps=8,
        num_stages=3,
    )


def sddmm(out: Tensor, a: Tensor, b: Tensor, matrix: Matrix, tile: tuple[int, int]) -> None:
    height = tile[0]
    entries = tile_for(matrix.nnz // (height * 256), 128, 256) if _is_fast(a, matrix) else 64
    pieces = matrix.plan(_pieces, height, entries)
    _block_sddmm(
        len(pieces.band),
        *(out, a.contiguous(), b.contiguous(), matrix.col, *pieces, len(a), matrix.rows, matrix.columns),
        ALIGN=_alignment(matrix),
        SAMPLES=32,
        ROWS=height,
        ENTRIES=entries,
        PRECISION=dot_precision(a.dtype),
        num_warps=4 if _is_fast(a, matrix) else 8,
        num_stages=3,
    )
