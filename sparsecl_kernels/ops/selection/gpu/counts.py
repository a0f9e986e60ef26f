"""How often each unit fires, for duty cycles."""

import triton.language as tl
from torch import Tensor

from ....runtime.gpu.launch import ceil_div, kernel
from ....runtime.gpu.primitives import Pointer, Scalar, load_float, span
from ..reference import segment_shape


@kernel("outer")
def _count_positive(
    counts: Pointer,
    x: Pointer,
    outer: Scalar,
    n: Scalar,
    inner: Scalar,
    OUTER: tl.constexpr,
    UNITS: tl.constexpr,
    INNER: tl.constexpr,
) -> None:
    """Adds to each of the n counts its positive elements in a tile of `x`, which is `(outer, n, inner)`."""
    tile, unit_tiles, inner_tiles = tl.program_id(0), tl.cdiv(n, UNITS), tl.cdiv(inner, INNER)
    i = span((tile % inner_tiles).to(tl.int64), INNER)[None, None, :]
    unit = span((tile // inner_tiles % unit_tiles).to(tl.int64), UNITS)
    o = span((tile // inner_tiles // unit_tiles).to(tl.int64), OUTER)[:, None, None]
    inside = (o < outer) & (unit < n)[None, :, None] & (i < inner)
    positive = load_float(x + (o * n + unit[None, :, None]) * inner + i, inside) > 0
    tl.atomic_add(counts + unit, tl.sum(tl.sum(positive.to(tl.int32), 0), 1), unit < n, sem="relaxed")


def count_positive(counts: Tensor, x: Tensor, dim: int) -> None:
    outer, n, inner = segment_shape(x, dim, dim + 1)
    across = 1 if inner == 1 else 8 if inner < 64 else 64
    units, deep = 64 // across, 32
    programs = ceil_div(outer, deep) * ceil_div(n, units) * ceil_div(inner, across)
    _count_positive(programs, counts.zero_(), x, outer, n, inner, OUTER=deep, UNITS=units, INNER=across)
