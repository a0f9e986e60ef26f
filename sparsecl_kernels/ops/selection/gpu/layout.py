"""Where the units of a segment, their boost and their bits lie."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ....runtime.gpu.primitives import (
    Pointer,
    Scalar,
    Tile,
    load_float,
    program,
    span,
)
from ..reference import segment_shape


class Segments(NamedTuple):
    """A contiguous `x` seen as `(outer, n, inner)`, in which the n units compete."""

    x: Any
    boost: Any
    boost_run: Any  # the units that share a factor, or None for a factor an element
    count: Any  # outer * inner
    n: Any
    inner: Any


def segments_of(x: Tensor, boost: Tensor | None, start: int, stop: int) -> Segments:
    boost_run = math.prod(x.shape[start + 1 : stop]) if boost is not None and boost.dim() == 1 else None
    outer, n, inner = segment_shape(x, start, stop)
    return Segments(x.contiguous(), boost, boost_run, outer * inner, n, inner)


def vector_of(source: Segments) -> int:
    """How many units one load brings."""
    return 16 // source.x.element_size() if source.n % 16 == 0 and source.inner == 1 else 1


@triton.jit
def readable(source: Segments, unit: Tile, VECTOR: tl.constexpr) -> Tile:
    """Spare units become the first ones again. Under masks, a thread's loads would go out a few at a time."""
    return tl.where(unit < source.n, unit, unit % VECTOR)


@triton.jit
def _address(array: Pointer, segment: Tile, unit: Tile, n: Scalar, inner: Scalar) -> Pointer:
    """Where `unit` of `segment` lies in an array `(outer, n, inner)`."""
    return array + (segment // inner * inner * n + segment % inner) + unit.to(tl.int64) * inner


@triton.jit
def in_x(source: Segments, array: Pointer, segment: Tile, unit: Tile) -> Pointer:
    return _address(array, segment, unit, source.n, source.inner)


@triton.jit
def boosted(source: Segments, values: Tile, segment: Tile, unit: Tile, inside: Tile) -> Tile:
    if source.boost_run is not None:
        values *= load_float(source.boost + unit // source.boost_run, unit < source.n)
    elif source.boost is not None:
        values *= load_float(in_x(source, source.boost, segment, unit), inside)
    return values


@triton.jit
def tile_of(n: Scalar, SEGMENTS: tl.constexpr, UNITS: tl.constexpr) -> tuple[Tile, Scalar]:
    """This program's segments, as a column, and which stretch of their units it has."""
    stretches = tl.cdiv(n, UNITS)
    return span(program() // stretches, SEGMENTS)[:, None], program() % stretches


@triton.jit
def words_of(
    source: Segments, bits: Pointer, segment: Tile, stretch: Scalar, UNITS: tl.constexpr
) -> tuple[Pointer, Tile]:
    """Where the words of a stretch of units lie, and which exist."""
    word, words = span(stretch, UNITS // 32)[None, :], tl.cdiv(source.n, 32)
    return _address(bits, segment, word, words, source.inner), (segment < source.count) & (word < words)
