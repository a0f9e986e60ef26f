"""Marks the k largest elements of rows too long for one program: exactly, in one read, with no host sync.

A random sample brackets the k-th largest. One pass marks what lies above the bracket and collects what lies
inside, and the same is done to those candidates until one program can hold them. Elements are compared by
rank, so ties and skewed values cost nothing extra. A bracket misses about once in a million; the last program
then searches the row itself.

Rows are read through a device function `READ(source, row, tile, offsets)`, which gives the float32 values at
`tile * TILE + offsets`, and how many of the tile's positions have one.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....runtime.gpu.launch import ceil_div, kernel
from ....runtime.gpu.primitives import (
    Pointer,
    Scalar,
    Source,
    Tile,
    count_bits,
    low_bits,
    lowest_bit,
    pack_words,
    program,
    span,
)
from .keys import NO_RANK, TOP_RANK, index_of, rank_bound, to_rank, words_exceeding

TILE = tl.constexpr(4096)
_HELD = 8192  # ranks that one program keeps in registers
_SIGMAS = tl.constexpr(5)

# A row's record at one level: the place of the answer among its candidates, their number, and their bracket.
_WANTED, _COUNT, _LOW, _HIGH, _RECORD = (tl.constexpr(field) for field in range(5))


class Level(NamedTuple):
    """Every row's record, and its candidates' ranks."""

    records: Any
    ranks: Any
    capacity: Any


@triton.jit
def _goal(level: Level, row: Scalar) -> tuple[Scalar, Scalar]:
    """The place wanted among the level's candidates and their number; both are 0 after a miss."""
    record = level.records + row * _RECORD
    wanted, count = tl.load(record + _WANTED), tl.load(record + _COUNT)
    hit = (wanted > 0) & (wanted <= count) & (count <= level.capacity)
    return tl.where(hit, wanted, 0), tl.where(hit, count, 0)


@triton.jit
def _element_ranks(source: Source, row: Scalar, tile: Tile, offsets: Tile, READ: tl.constexpr) -> Tile:
    values, filled = READ(source, row, tile, offsets)
    return tl.where(offsets < filled, to_rank(values, tile * TILE + offsets), NO_RANK)


@triton.jit
def _mark(words: Pointer, ranks: Tile, chosen: Tile, STEP: tl.constexpr) -> None:
    index = index_of(ranks, STEP)
    tl.atomic_or(words + (index >> 5), 1 << (index & 31).to(tl.int32), chosen, sem="relaxed")


@triton.jit
def _claim(level: Level, row: Scalar, above: Scalar, inside: Tile) -> tuple[Pointer, Scalar]:
    """Books a program's counts. Returns where each share of `inside` goes, and whether there is room."""
    record, total = level.records + row * _RECORD, tl.sum(inside)
    tl.atomic_add(record + _WANTED, -above.to(tl.int64), sem="relaxed")
    first = tl.atomic_add(record + _COUNT, total.to(tl.int64), sem="relaxed")
    slots = level.ranks + row * level.capacity + first + (tl.cumsum(inside, 0) - inside)
    return slots, first + total <= level.capacity


@triton.jit
def _draws(row: Scalar, count: Scalar, SAMPLE: tl.constexpr) -> Tile:
    """One position from each equal stretch of `count`, which varies less than free draws would."""
    draw = tl.arange(0, SAMPLE)
    noise = (draw + row * SAMPLE + 1).to(tl.uint32) * 0x2545F491
    noise = (noise ^ (noise >> 16)) * 0x7FEB352D
    noise = (noise ^ (noise >> 15)) * 0x2C1B3C6D
    start, stop = draw * count // SAMPLE, (draw + 1) * count // SAMPLE
    return start + ((stop - start) * (noise >> 8) >> 24)


@kernel("k", "size")
def _bracket(
    records: Pointer, source: Source, k: Scalar, size: Scalar, READ: tl.constexpr, SAMPLE: tl.constexpr
) -> None:
    """Two programs a row, one for each end. Without `READ`, `source` is the level before."""
    row, upper = program() // 2, program() % 2
    if READ is None:
        wanted, count = _goal(source, row)
        index = _draws(row, count, SAMPLE)
        ranks = tl.load(source.ranks + row * source.capacity + index, index < count, NO_RANK)
    else:
        wanted, count = k.to(tl.int64), size.to(tl.int64)
        index = _draws(row, count, SAMPLE)
        ranks = _element_ranks(source, row, index // TILE, (index % TILE).to(tl.int32), READ)

    expected = wanted.to(tl.float32) / tl.maximum(count, 1).to(tl.float32) * SAMPLE
    margin = _SIGMAS * (tl.sqrt(tl.maximum(expected * (1 - expected / SAMPLE), 0.0)) + 2)
    slack = (margin / 8).to(tl.int32)
    place = tl.where(upper == 1, expected - margin - slack, expected + margin).to(tl.int32)
    bound = tl.full((), TOP_RANK, tl.int64)
    if place > 0:
        bound = rank_bound(ranks, place, slack)
    record = records + row * _RECORD
    tl.store(record + _LOW + upper, bound)
    tl.store(record + _WANTED + upper, tl.where(upper == 1, 0, wanted))


@triton.jit
def _reaching(values: Tile, tile: Scalar, bound: Scalar, STEP: tl.constexpr) -> Tile:
    """The words that flag a tile's elements of rank `bound` or more."""
    last_tie = index_of(bound, STEP)
    key = (bound >> 32) + ((last_tie + 2**32 - 1) >> 32)
    key = tl.minimum(tl.maximum(key, 1 - 2**31), 2**31 - 1).to(tl.int32)
    words = words_exceeding(values, key - (last_tie // TILE > tile).to(tl.int32))
    if last_tie // TILE == tile:
        ties_win = low_bits((last_tie % TILE).to(tl.int32) + 1 - tl.arange(0, TILE // 32)[None, :] * 32)
        words |= words_exceeding(values, key - 1) & ties_win
    return tl.reshape(words, (TILE // 32,))


@kernel("tiles")
def _filter_elements(
    bits: Pointer,
    level: Level,
    source: Source,
    words: Scalar,
    tiles: Scalar,
    READ: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    row, tile = program() // tiles, program() % tiles
    values, filled = READ(source, row, tile, tl.arange(0, TILE)[None, :])
    exists = low_bits(filled - tl.arange(0, TILE // 32) * 32)
    record = level.records + row * _RECORD
    above = _reaching(values, tile, tl.load(record + _HIGH), STEP) & exists
    left = _reaching(values, tile, tl.load(record + _LOW), STEP) & exists & ~above
    word = span(tile, TILE // 32)
    tl.store(bits + row * words + word, above, word < words)

    # Candidates are few, so each word reads its own again instead of every element working out a slot.
    counts = count_bits(left)
    slots, room = _claim(level, row, tl.sum(count_bits(above)), counts)
    for taken in range(tl.where(room, tl.max(counts), 0)):
        offsets = tl.arange(0, TILE // 32) * 32 + lowest_bit(left)
        tl.store(slots + taken, _element_ranks(source, row, tile, offsets, READ), left != 0)
        left &= left - 1


@kernel("words")
def _filter_candidates(
    bits: Pointer, level: Level, source: Level, words: Scalar, STEP: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    blocks = tl.cdiv(source.capacity, BLOCK)
    row, block = program() // blocks, program() % blocks
    _, count = _goal(source, row)
    if block * BLOCK < count:
        index = span(block, BLOCK)
        ranks = tl.load(source.ranks + row * source.capacity + index, index < count, NO_RANK)
        record = level.records + row * _RECORD
        above = ranks >= tl.load(record + _HIGH)
        inside = (ranks >= tl.load(record + _LOW)) & ~above
        _mark(bits + row * words, ranks, above, STEP)
        slots, room = _claim(level, row, tl.sum(above.to(tl.int32)), inside.to(tl.int32))
        if room:
            tl.store(slots, ranks, inside)


@kernel("k", "words", "tiles")
def _finish(
    bits: Pointer,
    level: Level,
    source: Source,
    k: Scalar,
    words: Scalar,
    tiles: Scalar,
    READ: tl.constexpr,
    STEP: tl.constexpr,
    HELD: tl.constexpr,
) -> None:
    row = program()
    wanted, count = _goal(level, row)
    if wanted > 0:
        index = tl.arange(0, HELD)
        ranks = tl.load(level.ranks + row * level.capacity + index, index < count, NO_RANK)
        _mark(bits + row * words, ranks, ranks >= rank_bound(ranks, wanted.to(tl.int32), 0), STEP)
    else:
        _search_row(bits + row * words, source, row, k, words, tiles, READ)


@triton.jit
def _search_row(
    bits: Pointer, source: Source, row: Scalar, k: Scalar, words: Scalar, tiles: Scalar, READ: tl.constexpr
) -> None:
    """The way out after a miss: builds the k-th largest rank bit by bit, reading the row for each."""
    offsets = tl.arange(0, TILE)[None, :]
    bound = tl.full((), NO_RANK, tl.int64)
    for bit in range(64):
        trial = bound ^ (tl.full((), 1, tl.int64) << (63 - bit))
        reached = tl.zeros((), tl.int64)
        for tile in range(tiles):
            ranks = _element_ranks(source, row, tl.cast(tile, tl.int64), offsets, READ)
            reached += tl.sum((ranks >= trial).to(tl.int32))
        bound = tl.where(reached >= k, trial, bound)
    for tile in range(tiles):
        kept = _element_ranks(source, row, tl.cast(tile, tl.int64), offsets, READ) >= bound
        word = span(tl.cast(tile, tl.int64), TILE // 32)[None, :]
        tl.store(bits + word, pack_words(kept), word < words)


def _capacity(size: int, sample: int, fraction: float) -> int:
    """Room for what falls in the bracket around that fraction of a row, at the same odds as the bracket's."""
    margin = _SIGMAS.value * (math.sqrt(sample * fraction * (1 - fraction)) + 2)
    drawn_inside = 2.25 * margin + 2
    return 16 * math.ceil(size * (drawn_inside + _SIGMAS.value * math.sqrt(drawn_inside)) / sample / 16)


def mark_largest(
    bits: Tensor,
    read: Callable[..., Any],
    source: tuple[Any, ...],
    size: int,
    k: int,
    step: int,
    most_drawn: int = _HELD,
) -> None:
    """Fills `bits`, int32 `(rows, words)`, with flags for the `k` largest of each row's `size` positions."""
    if size > step << 32:
        raise ValueError(f"a GPU selects among at most {step << 32:,} elements of this dtype; got {size:,}")
    if not k:
        bits.zero_()
        return
    (rows, words), tiles = bits.shape, ceil_div(size, TILE.value)

    def bracketed(
        source: tuple[Any, ...], read: Callable[..., Any] | None, size: int, fraction: float
    ) -> Level:
        sample = 2048 if rows > 64 else most_drawn if read else _HELD  # scattered reads are dear
        capacity = _capacity(size, sample, fraction)
        records, ranks = (bits.new_empty(rows, each, dtype=torch.int64) for each in (_RECORD.value, capacity))
        _bracket(
            2 * rows,
            records,
            source,
            k,
            size,
            READ=read,
            SAMPLE=sample,
            num_warps=8 if rows > 64 else 16,
        )
        return Level(records, ranks, capacity)

    level = bracketed(source, read, size, k / size)
    _filter_elements(rows * tiles, bits, level, source, words, tiles, READ=read, STEP=step)
    while level.capacity > _HELD:
        before, level = level, bracketed(level, None, level.capacity, 0.5)
        blocks = ceil_div(before.capacity, 2048)
        _filter_candidates(rows * blocks, bits, level, before, words, STEP=step, BLOCK=2048, num_warps=8)
    held = 2048 if level.capacity <= 2048 else _HELD
    _finish(
        rows,
        bits,
        level,
        source,
        k,
        words,
        tiles,
        READ=read,
        STEP=step,
        HELD=held,
        num_warps=max(8, held // 512),
    )
