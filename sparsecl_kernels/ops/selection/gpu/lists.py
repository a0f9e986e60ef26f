"""Winners as values and ascending indices."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....runtime.bits import word_count
from ....runtime.gpu.launch import ceil_div, kernel
from ....runtime.gpu.primitives import (
    Pointer,
    Scalar,
    Tile,
    count_bits,
    load_float,
    lowest_bit,
    program,
    span,
)
from .. import new_selection
from .keys import to_key, to_value
from .layout import Segments, boosted, in_x, readable, segments_of, tile_of, vector_of
from .segments import select

_BLOCK = tl.constexpr(32)


@kernel("rows", "k")
def _list_winners(
    values: Pointer,
    indices: Pointer,
    x: Pointer,
    bits: Pointer,
    earlier: Pointer,
    rows: Scalar,
    n: Scalar,
    k: Scalar,
    RELU: tl.constexpr,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    """Lists the set bits of a stretch of words. `earlier` has each row's running count by stretch."""
    words = tl.cdiv(n, 32)
    row, stretch = tile_of(words, ROWS, WORDS)
    word = span(stretch, WORDS)[None, :]
    left = tl.load(bits + row * words + word, (row < rows) & (word < words), 0)
    counts = count_bits(left)
    slot = row * k + tl.cumsum(counts, 1) - counts
    if earlier is not None and stretch > 0:
        slot += tl.load(earlier + row * tl.cdiv(words, WORDS) + stretch - 1, row < rows, 0)
    for taken in range(tl.max(counts)):
        unit = word * 32 + lowest_bit(left)
        won = tl.load(x + row * n + unit, left != 0)
        if RELU:
            won = tl.where(won.to(tl.float32) <= 0, tl.zeros_like(won), won)
        tl.store(values + slot + taken, won, left != 0)
        tl.store(indices + slot + taken, unit, left != 0)
        left &= left - 1


@kernel()
def _count_stretches(counts: Pointer, bits: Pointer, words: Scalar, WORDS: tl.constexpr) -> None:
    row, stretch = tile_of(words, 1, WORDS)
    word = span(stretch, WORDS)[None, :]
    tl.store(counts + program(), tl.sum(count_bits(tl.load(bits + row * words + word, word < words, 0))))


@triton.jit
def _ranked(source: Segments, row: Scalar, unit: Tile, VECTOR: tl.constexpr) -> Tile:
    """The values that compete, with minus infinity past the end of the row."""
    read = readable(source, unit, VECTOR)
    ranked = boosted(source, load_float(in_x(source, source.x, row, read), True), row, read, True)
    return tl.where(unit < source.n, ranked, -float("inf"))


@kernel("blocks")
def _block_maxima(
    maxima: Pointer, source: Segments, blocks: Scalar, VECTOR: tl.constexpr, BLOCKS: tl.constexpr
) -> None:
    row, tile = program() // tl.cdiv(blocks, BLOCKS), tl.program_id(0) % tl.cdiv(blocks, BLOCKS)
    block = span(tile, BLOCKS)
    keys = to_key(_ranked(source, row, span(tile, BLOCKS * _BLOCK), VECTOR))
    tops = to_value(tl.max(tl.reshape(keys, (BLOCKS, _BLOCK)), 1))
    tl.store(maxima + row * blocks + block, tops, block < blocks)


@kernel("k")
def _gather_blocks(
    candidates: Pointer, source: Segments, chosen: Pointer, k: Scalar, TILE: tl.constexpr
) -> None:
    tiles = tl.cdiv(k * _BLOCK, TILE)
    row, place = program() // tiles, span(program() % tiles, TILE)
    unit = tl.load(chosen + row * k + place // _BLOCK, place < k * _BLOCK, 0) * _BLOCK + place % _BLOCK
    tl.store(candidates + row * k * _BLOCK + place, _ranked(source, row, unit, 1), place < k * _BLOCK)


@kernel("count", "n", "k")
def _trace_back(
    out: Pointer,
    indices: Pointer,
    bits: Pointer,
    x: Pointer,
    chosen: Pointer,
    count: Scalar,
    n: Scalar,
    k: Scalar,
    RELU: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Turns `indices` among candidates into units, and lists their values or, given `bits`, places them."""
    slot = span(program(), TILE)
    row, place = slot // k, tl.load(indices + slot, slot < count, 0)
    unit = tl.load(chosen + row * k + place // _BLOCK, slot < count, 0) * _BLOCK + place % _BLOCK
    won = load_float(x + row * n + unit, slot < count)
    kept = (slot < count) & ~(won <= 0) if RELU else slot < count
    if bits is None:
        tl.store(indices + slot, unit, slot < count)
        tl.store(out + slot, tl.where(kept, won, 0.0), slot < count)
    else:
        tl.store(out + row * n + unit, won, kept)
        tl.atomic_or(
            bits + row * tl.cdiv(n, 32) + unit // 32, 1 << (unit % 32).to(tl.int32), kept, sem="relaxed"
        )


def has_few_winners(source: Segments, k: int, shortest: int) -> bool:
    """Whether `through_block_maxima` reads little beyond the rows once, and they are worth its launches."""
    long = source.inner == 1 and shortest <= source.n < 2**30 and source.count * source.n >= 1 << 23
    return long and 0 < 4 * _BLOCK.value * k <= source.n


def through_block_maxima(source: Segments, k: int, out: Tensor, bits: Tensor | None, relu: bool) -> Tensor:
    """The k blocks of neighbours with the largest maxima hold every winner, so only they are searched.

    Fills `out` with the winners' values: listed or, along with `bits`, in place among zeros. A list's indices
    are returned.
    """
    rows, blocks = source.count, ceil_div(source.n, _BLOCK.value)
    maxima = out.new_empty(rows, blocks, dtype=out.dtype if source.boost is None else torch.float32)
    _block_maxima(rows * ceil_div(blocks, 64), maxima, source, blocks, VECTOR=vector_of(source), BLOCKS=64)
    _, chosen = select_winners(maxima, None, k, False)
    candidates = maxima.new_empty(rows, k * _BLOCK.value)
    _gather_blocks(rows * ceil_div(k * _BLOCK.value, 512), candidates, source, chosen, k, TILE=512)
    _, indices = select_winners(candidates, None, k, False)
    if bits is not None:
        out.zero_()
        bits.zero_()
    tensors = out, indices, bits, source.x, chosen
    _trace_back(ceil_div(rows * k, 128), *tensors, rows * k, source.n, k, RELU=relu, TILE=128)
    return indices


def select_winners(x: Tensor, boost: Tensor | None, k: int, relu: bool) -> tuple[Tensor, Tensor]:
    values, indices = new_selection(x, k)
    if not values.numel():
        return values, indices
    source = segments_of(x, boost, x.dim() - 1, x.dim())
    if has_few_winners(source, k, 8192):
        return values, through_block_maxima(source, k, values, None, relu)
    rows, words = source.count, word_count(source.n)
    bits = x.new_empty(rows, words, dtype=torch.int32)
    select(source, k, bits, None, False, False)

    across = 16 if words <= 16 else 128 if words <= 128 else 1024
    deep, stretches, earlier = max(1, 128 // across), ceil_div(words, across), None
    if stretches > 1:
        earlier = indices.new_empty(rows, stretches)
        _count_stretches(rows * stretches, earlier, bits, words, WORDS=across)
        earlier.cumsum_(1)
    tensors = values, indices, source.x, bits, earlier
    _list_winners(
        ceil_div(rows, deep) * stretches, *tensors, rows, source.n, k, RELU=relu, ROWS=deep, WORDS=across
    )
    return values, indices
