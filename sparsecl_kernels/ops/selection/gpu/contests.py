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
    keep,
    left_in,
    load_float,
    pack_words,
    program,
    span,
    unpack_words,
)
from .keys import bracket, break_ties, exceeding, key_step, padded, words_exceeding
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
def _write(
    out: Pointer,
    in_bits: Pointer,
    exist: Tile,
    source: Contests,
    contest: Tile,
    values: Tile,
    flags: Tile,
    RELU: tl.constexpr,
) -> None:
    unit = tl.arange(0, flags.shape[1])[None, :]
    inside = (unit < source.n) & (contest < source.count)
    if values is None:  # reading them again, from cache, saves the registers to hold them
        values = tl.load(in_x(source, source.x, contest, unit), inside, cache_modifier=".cg").to(tl.float32)
    if RELU:
        flags = tl.where(values <= 0, 0, flags)
    tl.store(in_x(source, out, contest, unit), keep(values, flags), inside)
    tl.store(in_bits, pack_words(flags), exist)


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
    contest, unit = span(program(), CONTESTS)[:, None], tl.arange(0, UNITS)[None, :]
    unit = readable(source, unit, VECTOR)
    real = True if CONTESTS == 1 else contest < source.count
    values = load_float(in_x(source, source.x, contest, unit), real)
    ranked = tl.abs(values) if MAGNITUDE else boosted(source, values, contest, unit, real)
    low, high, over_low, over_high = bracket(ranked, source.n, k, STEP, LOADS)
    ranked = padded(ranked, source.n)
    in_bits, exist = words_of(source, bits, contest, 0, UNITS)
    if out is None:
        words = words_exceeding(ranked, low)
        if tl.max(over_low) > k:
            words = break_ties(ranked, words, high, k - over_high)
        tl.store(in_bits, words, exist)
    elif tl.max(over_low) > k:
        # Each branch writes for itself: flags that outlived it would each take a register.
        words = break_ties(ranked, words_exceeding(ranked, low), high, k - over_high)
        _write(out, in_bits, exist, source, contest, None, unpack_words(words), RELU)
    else:
        held: tl.constexpr = source.boost is None and source.x.dtype.element_ty == tl.float32
        _write(out, in_bits, exist, source, contest, ranked if held else None, exceeding(ranked, low), RELU)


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


def _held(source: Contests, writes: bool) -> int:
    """The most values that a thread can hold without spilling."""
    narrow, boosts = vector_of(source) == 1, source.boost is not None
    if source.inner > 1 or (narrow and boosts):
        return 16
    return 32 if narrow or boosts or not writes else 64


def decide(source: Contests, k: int, bits: Tensor, out: Tensor | None, relu: bool, magnitude: bool) -> None:
    """Fills `bits` and, if it is given, `out`."""
    if not source.count or not source.n:
        return
    step = key_step(source.x, source.boost)
    held = _held(source, out is not None)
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
