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
from .contests import decide
from .keys import to_key, to_value
from .layout import Contests, boosted, contests_of, in_x, readable, tile_of, vector_of

_GROUP = tl.constexpr(32)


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
def _ranked(source: Contests, row: Scalar, unit: Tile, VECTOR: tl.constexpr) -> Tile:
    """The values that compete, with minus infinity past the end of the row."""
    read = readable(source, unit, VECTOR)
    ranked = boosted(source, load_float(in_x(source, source.x, row, read), True), row, read, True)
    return tl.where(unit < source.n, ranked, -float("inf"))


@kernel("groups")
def _group_maxima(
    maxima: Pointer, source: Contests, groups: Scalar, VECTOR: tl.constexpr, GROUPS: tl.constexpr
) -> None:
    row, tile = program() // tl.cdiv(groups, GROUPS), tl.program_id(0) % tl.cdiv(groups, GROUPS)
    group = span(tile, GROUPS)
    keys = to_key(_ranked(source, row, span(tile, GROUPS * _GROUP), VECTOR))
    tops = to_value(tl.max(tl.reshape(keys, (GROUPS, _GROUP)), 1))
    tl.store(maxima + row * groups + group, tops, group < groups)


@kernel("k")
def _gather_groups(
    candidates: Pointer, source: Contests, chosen: Pointer, k: Scalar, TILE: tl.constexpr
) -> None:
    tiles = tl.cdiv(k * _GROUP, TILE)
    row, place = program() // tiles, span(program() % tiles, TILE)
    unit = tl.load(chosen + row * k + place // _GROUP, place < k * _GROUP, 0) * _GROUP + place % _GROUP
    tl.store(candidates + row * k * _GROUP + place, _ranked(source, row, unit, 1), place < k * _GROUP)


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
    unit = tl.load(chosen + row * k + place // _GROUP, slot < count, 0) * _GROUP + place % _GROUP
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


def has_few_winners(source: Contests, k: int, shortest: int) -> bool:
    """Whether `through_groups` reads little beyond the rows once, and they are worth its launches."""
    long = source.inner == 1 and shortest <= source.n < 2**30 and source.count * source.n >= 1 << 23
    return long and 0 < 4 * _GROUP.value * k <= source.n


def through_groups(source: Contests, k: int, out: Tensor, bits: Tensor | None, relu: bool) -> Tensor:
    """The k groups of neighbours with the largest maxima hold every winner, so only they are searched.

    Fills `out` with the winners' values: listed or, along with `bits`, in place among zeros. A list's indices
    are returned.
    """
    rows, groups = source.count, ceil_div(source.n, _GROUP.value)
    maxima = out.new_empty(rows, groups, dtype=out.dtype if source.boost is None else torch.float32)
    _group_maxima(rows * ceil_div(groups, 64), maxima, source, groups, VECTOR=vector_of(source), GROUPS=64)
    _, chosen = select_winners(maxima, None, k, False)
    candidates = maxima.new_empty(rows, k * _GROUP.value)
    _gather_groups(rows * ceil_div(k * _GROUP.value, 512), candidates, source, chosen, k, TILE=512)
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
    source = contests_of(x, boost, x.dim() - 1, x.dim())
    if has_few_winners(source, k, 8192):
        return values, through_groups(source, k, values, None, relu)
    rows, words = source.count, word_count(source.n)
    bits = x.new_empty(rows, words, dtype=torch.int32)
    decide(source, k, bits, None, False, False)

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
