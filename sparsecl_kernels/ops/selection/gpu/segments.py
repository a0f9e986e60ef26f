"""Selects in each segment: in registers where it fits, and through the threshold filter where not."""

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
from .layout import Segments, boosted, in_x, readable, tile_of, vector_of, words_of
from .threshold_filter import TILE, mark_largest


@triton.jit
def _read(source: Segments, segment: Scalar, tile: Tile, offsets: Tile) -> tuple[Tile, Tile]:
    unit, filled = tile * TILE + offsets, left_in(source.n, tile, TILE)
    values = load_float(in_x(source, source.x, segment, unit), offsets < filled)
    return boosted(source, values, segment, unit, offsets < filled), filled


@triton.jit
def _read_magnitudes(source: Segments, segment: Scalar, tile: Tile, offsets: Tile) -> tuple[Tile, Tile]:
    values, filled = _read(source, segment, tile, offsets)
    return tl.abs(values), filled


@triton.jit
def _load(source: Segments, segment: Tile, unit: Tile, CACHE: tl.constexpr) -> Tile:
    real = True if segment.numel == 1 else segment < source.count
    return tl.load(in_x(source, source.x, segment, unit), real, 0.0, cache_modifier=CACHE).to(tl.float32)


@triton.jit
def _ranked(
    source: Segments, segment: Tile, unit: Tile, MAGNITUDE: tl.constexpr, CACHE: tl.constexpr
) -> Tile:
    values = _load(source, segment, unit, CACHE)
    return tl.abs(values) if MAGNITUDE else boosted(source, values, segment, unit, segment < source.count)


@triton.jit
def _clear(out: Pointer, source: Segments, segment: Tile, words: Tile) -> None:
    for _ in range(tl.max(count_bits(words))):
        unit = tl.arange(0, words.shape[1])[None, :] * 32 + lowest_bit(words)
        tl.store(
            in_x(source, out, segment, unit), 0.0, (words != 0) & (unit < source.n) & (segment < source.count)
        )
        words &= words - 1


@kernel("k")
def _select_in_registers(
    bits: Pointer,
    out: Pointer,
    source: Segments,
    k: Scalar,
    RELU: tl.constexpr,
    MAGNITUDE: tl.constexpr,
    STEP: tl.constexpr,
    LOADS: tl.constexpr,
    VECTOR: tl.constexpr,
    SEGMENTS: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    """Keeps all that ties with the k-th largest, then takes back any ties too many.

    Values are read again, from cache, wherever holding them would spill. Cache hints keep those loads apart.
    """
    segment, unit = span(program(), SEGMENTS)[:, None], tl.arange(0, UNITS)[None, :]
    read = readable(source, unit, VECTOR)
    ranked = _ranked(source, segment, read, MAGNITUDE, "")
    low, high, over_low, over_high = bracket(ranked, source.n, k, STEP, LOADS)
    ranked = padded(ranked, source.n)
    flags = exceeding(ranked, low)
    in_bits, exist = words_of(source, bits, segment, 0, UNITS)
    if out is not None:
        plain: tl.constexpr = source.boost is None and source.x.dtype.element_ty == tl.float32
        values = ranked if plain else _load(source, segment, read, ".cg")
        if source.boost is None:
            flags = exceeding(padded(values, source.n), low)
        if RELU:
            flags = tl.where(values <= 0, 0, flags)
        tl.store(
            in_x(source, out, segment, unit),
            keep(values, flags),
            (unit < source.n) & (segment < source.count),
        )
    tl.store(in_bits, pack_words(flags), exist)

    if tl.max(over_low) > k:
        # With the same addresses as before, the compiler would hold them all this while.
        reread = tl.where(unit < source.n, unit, source.n - VECTOR + unit % VECTOR)
        again = padded(_ranked(source, segment, reread, MAGNITUDE, ".ca"), source.n)
        losers = losing_ties(again, low, high, k - over_high)
        tl.debug_barrier()
        tl.atomic_and(in_bits, ~losers, exist & (losers != 0), sem="relaxed")
        if out is not None:
            are_zero = (high == 0) & (source.boost is None)  # as after a ReLU, when there can be very many
            _clear(out, source, segment, tl.where(are_zero, 0, losers))


@kernel()
def _keep(
    out: Pointer,
    bits: Pointer,
    source: Segments,
    UNIFORM: tl.constexpr,
    RELU: tl.constexpr,
    SEGMENTS: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    """Applies `bits` to `x`, one element if `UNIFORM`. `RELU` clears the bits of values at most 0."""
    segment, stretch = tile_of(source.n, SEGMENTS, UNITS)
    offsets = tl.arange(0, UNITS)[None, :]
    unit = stretch * UNITS + offsets
    inside = (segment < source.count) & (offsets < left_in(source.n, stretch, UNITS))
    in_bits, exist = words_of(source, bits, segment, stretch, UNITS)
    words = tl.load(in_bits, exist, 0)
    if UNIFORM:
        values = tl.broadcast_to(tl.load(source.x).to(tl.float32), inside.shape)
    else:
        values = load_float(in_x(source, source.x, segment, unit), inside)
    if RELU:
        words &= pack_words(tl.where(values <= 0, 0, 1))
        tl.store(in_bits, words, exist)
    tl.store(in_x(source, out, segment, unit), keep(values, unpack_words(words)), inside)


def _held(source: Segments) -> int:
    """The most values that a thread can hold without spilling."""
    narrow, boosts = vector_of(source) == 1, source.boost is not None
    if source.inner > 1 or (narrow and boosts):
        return 16
    return 32 if narrow or boosts else 64


def select(source: Segments, k: int, bits: Tensor, out: Tensor | None, relu: bool, magnitude: bool) -> None:
    """Fills `bits` and, if it is given, `out`."""
    if not source.count or not source.n:
        return
    step = key_step(source.x, source.boost)
    held = _held(source)
    if source.n <= 512 * held:
        units = tile_for(source.n, 32, 512 * held)
        segments = max(1, (256 if source.inner == 1 else 512) // units)
        warps = max(1, units // (32 * held))  # within one warp, a count needs no barrier
        vector = vector_of(source)
        _select_in_registers(
            ceil_div(source.count, segments),
            *(bits, out, source, k),
            RELU=relu,
            MAGNITUDE=magnitude,
            STEP=step,
            VECTOR=vector,
            LOADS=max(1, units // (warps * 32 * vector)) if source.inner == 1 else 1,
            SEGMENTS=segments,
            UNITS=units,
            num_warps=warps,
            maxnreg=128 if warps >= 4 else None,  # so that two programs overlap on a multiprocessor
        )
        return
    by_segment = bits.view(-1, word_count(source.n), source.inner).mT
    rows = by_segment.contiguous().view(source.count, -1)
    mark_largest(rows, _read_magnitudes if magnitude else _read, source, source.n, k, step)
    if source.inner > 1:
        by_segment.copy_(rows.view(by_segment.shape))
    if out is not None:
        apply_bits(source, bits, out, relu)


def apply_bits(source: Segments, bits: Tensor, out: Tensor, relu: bool) -> None:
    units = 32 if source.inner > 1 or source.n <= 64 else 256 if source.n < 4096 else 1024
    segments = 1024 // units
    programs = ceil_div(source.count, segments) * ceil_div(source.n, units)
    uniform = source.x.numel() < out.numel()
    _keep(programs, out, bits, source, UNIFORM=uniform, RELU=relu, SEGMENTS=segments, UNITS=units)
