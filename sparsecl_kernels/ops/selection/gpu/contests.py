"""Decides contests: as they are read where one fits in registers, and through the sieve where not."""

import triton
import triton.language as tl
from torch import Tensor

from ....runtime.bits import word_count
from ....runtime.gpu.launch import ceil_div, kernel, tile_for
from ....runtime.gpu.primitives import (
    Pointer,
    Scalar,
    Tile,
    count_bits,
    keep,
    left_in,
    load_float,
    lowest_bit,
    pack_words,
    program,
    span,
    unpack_words,
)
from .keys import bracket, exceeding, key_step, losing_ties, padded
from .layout import Contests, boosted, in_x, readable, tile_of, vector_of, words_of
from .sieve import TILE, mark_largest


@triton.jit
def _read(source: Contests, contest: Scalar, tile: Tile, offsets: Tile) -> tuple[Tile, Tile]:
    unit, filled = tile * TILE + offsets, left_in(source.n, tile, TILE)
    values = load_float(in_x(source, source.x, contest, unit), offsets < filled)
    return boosted(source, values, contest, unit, offsets < filled), filled


@triton.jit
def _read_magnitudes(source: Contests, contest: Scalar, tile: Tile, offsets: Tile) -> tuple[Tile, Tile]:
    values, filled = _read(source, contest, tile, offsets)
    return tl.abs(values), filled


@triton.jit
def _load(source: Contests, contest: Tile, unit: Tile, CACHE: tl.constexpr) -> Tile:
    real = True if contest.numel == 1 else contest < source.count
    return tl.load(in_x(source, source.x, contest, unit), real, 0.0, cache_modifier=CACHE).to(tl.float32)


@triton.jit
def _ranked(
    source: Contests, contest: Tile, unit: Tile, MAGNITUDE: tl.constexpr, CACHE: tl.constexpr
) -> Tile:
    values = _load(source, contest, unit, CACHE)
    return tl.abs(values) if MAGNITUDE else boosted(source, values, contest, unit, contest < source.count)


@triton.jit
def _clear(out: Pointer, source: Contests, contest: Tile, words: Tile) -> None:
    for _ in range(tl.max(count_bits(words))):
        unit = tl.arange(0, words.shape[1])[None, :] * 32 + lowest_bit(words)
        tl.store(
            in_x(source, out, contest, unit), 0.0, (words != 0) & (unit < source.n) & (contest < source.count)
        )
        words &= words - 1


@kernel("k")
def _compete(
    bits: Pointer,
    out: Pointer,
    source: Contests,
    k: Scalar,
    RELU: tl.constexpr,
    MAGNITUDE: tl.constexpr,
    STEP: tl.constexpr,
    LOADS: tl.constexpr,
    VECTOR: tl.constexpr,
    CONTESTS: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    """Keeps all that ties with the k-th largest, then takes back any ties too many.

    Values are read again, from cache, wherever holding them would spill. Cache hints keep those loads apart.
    """
    contest, unit = span(program(), CONTESTS)[:, None], tl.arange(0, UNITS)[None, :]
    read = readable(source, unit, VECTOR)
    ranked = _ranked(source, contest, read, MAGNITUDE, "")
    low, high, over_low, over_high = bracket(ranked, source.n, k, STEP, LOADS)
    ranked = padded(ranked, source.n)
    flags = exceeding(ranked, low)
    in_bits, exist = words_of(source, bits, contest, 0, UNITS)
    if out is not None:
        plain: tl.constexpr = source.boost is None and source.x.dtype.element_ty == tl.float32
        values = ranked if plain else _load(source, contest, read, ".cg")
        if source.boost is None:
            flags = exceeding(padded(values, source.n), low)
        if RELU:
            flags = tl.where(values <= 0, 0, flags)
        tl.store(
            in_x(source, out, contest, unit),
            keep(values, flags),
            (unit < source.n) & (contest < source.count),
        )
    tl.store(in_bits, pack_words(flags), exist)

    if tl.max(over_low) > k:
        # With the same addresses as before, the compiler would hold them all this while.
        reread = tl.where(unit < source.n, unit, source.n - VECTOR + unit % VECTOR)
        again = padded(_ranked(source, contest, reread, MAGNITUDE, ".ca"), source.n)
        losers = losing_ties(again, low, high, k - over_high)
        tl.debug_barrier()
        tl.atomic_and(in_bits, ~losers, exist & (losers != 0), sem="relaxed")
        if out is not None:
            are_zero = (high == 0) & (source.boost is None)  # as after a ReLU, when there can be very many
            _clear(out, source, contest, tl.where(are_zero, 0, losers))


@kernel()
def _keep(
    out: Pointer,
    bits: Pointer,
    source: Contests,
    UNIFORM: tl.constexpr,
    RELU: tl.constexpr,
    CONTESTS: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    """Applies `bits` to `x`, one element if `UNIFORM`. `RELU` clears the bits of values at most 0."""
    contest, stretch = tile_of(source.n, CONTESTS, UNITS)
    offsets = tl.arange(0, UNITS)[None, :]
    unit = stretch * UNITS + offsets
    inside = (contest < source.count) & (offsets < left_in(source.n, stretch, UNITS))
    in_bits, exist = words_of(source, bits, contest, stretch, UNITS)
    words = tl.load(in_bits, exist, 0)
    if UNIFORM:
        values = tl.broadcast_to(tl.load(source.x).to(tl.float32), inside.shape)
    else:
        values = load_float(in_x(source, source.x, contest, unit), inside)
    if RELU:
        words &= pack_words(tl.where(values <= 0, 0, 1))
        tl.store(in_bits, words, exist)
    tl.store(in_x(source, out, contest, unit), keep(values, unpack_words(words)), inside)


def _held(source: Contests) -> int:
    """The most values that a thread can hold without spilling."""
    narrow, boosts = vector_of(source) == 1, source.boost is not None
    if source.inner > 1 or (narrow and boosts):
        return 16
    return 32 if narrow or boosts else 64


def decide(source: Contests, k: int, bits: Tensor, out: Tensor | None, relu: bool, magnitude: bool) -> None:
    """Fills `bits` and, if it is given, `out`."""
    if not source.count or not source.n:
        return
    step = key_step(source.x, source.boost)
    held = _held(source)
    if source.n <= 512 * held:
        units = tile_for(source.n, 32, 512 * held)
        contests = max(1, (256 if source.inner == 1 else 512) // units)
        warps = max(1, units // (32 * held))  # within one warp, a count needs no barrier
        vector = vector_of(source)
        _compete(
            ceil_div(source.count, contests),
            *(bits, out, source, k),
            RELU=relu,
            MAGNITUDE=magnitude,
            STEP=step,
            VECTOR=vector,
            LOADS=max(1, units // (warps * 32 * vector)) if source.inner == 1 else 1,
            CONTESTS=contests,
            UNITS=units,
            num_warps=warps,
            maxnreg=128 if warps >= 4 else None,  # so that two programs overlap on a multiprocessor
        )
        return
    by_contest = bits.view(-1, word_count(source.n), source.inner).mT
    rows = by_contest.contiguous().view(source.count, -1)
    mark_largest(rows, _read_magnitudes if magnitude else _read, source, source.n, k, step)
    if source.inner > 1:
        by_contest.copy_(rows.view(by_contest.shape))
    if out is not None:
        apply_bits(source, bits, out, relu)


def apply_bits(source: Contests, bits: Tensor, out: Tensor, relu: bool) -> None:
    units = 32 if source.inner > 1 or source.n <= 64 else 256 if source.n < 4096 else 1024
    contests = 1024 // units
    programs = ceil_div(source.count, contests) * ceil_div(source.n, units)
    uniform = source.x.numel() < out.numel()
    _keep(programs, out, bits, source, UNIFORM=uniform, RELU=relu, CONTESTS=contests, UNITS=units)
