"""The products for many winners, which cuBLAS does best on dense rows."""

import torch
import triton.language as tl
from torch import Tensor

from ....runtime.gpu.launch import ceil_div, kernel
from ....runtime.gpu.primitives import Pointer, Scalar, load_float, program, span
from ...products import as_matrix, dense_product
from . import gathered
from .indices import load_units

_TILE = 512


@kernel("k", "units")
def _place(
    rows: Pointer, values: Pointer, indices: Pointer, k: Scalar, units: Scalar, TILE: tl.constexpr
) -> None:
    """One warp has a row, so repeated positions always add up in the same order."""
    for done in range(0, k, TILE):
        place = done + tl.arange(0, TILE)
        unit, spoilt = load_units(indices + program() * k + place, place < k, units)
        value = load_float(values + program() * k + place, place < k) + spoilt
        tl.atomic_add(rows + program() * units + unit, value, place < k, sem="relaxed")


@kernel()
def _narrow(out: Pointer, rows: Pointer, count: Scalar, SPLITS: tl.constexpr, TILE: tl.constexpr) -> None:
    """Half precision may not hold a repeated position's sum. `SPLITS` adds a second part; else it is NaN."""
    at = span(program(), TILE)
    exact = tl.load(rows + at, at < count, 0.0)
    rounded = exact.to(out.dtype.element_ty).to(tl.float32)
    rest = tl.where(rounded == exact, 0.0, exact - rounded)
    if SPLITS:
        tl.store(out + count + at, rest, at < count)
    tl.store(out + at, rounded if SPLITS else tl.where(rest == 0, rounded, float("nan")), at < count)


@kernel("count", "k", "units")
def _pick(
    out: Pointer, rows: Pointer, indices: Pointer, count: Scalar, k: Scalar, units: Scalar, TILE: tl.constexpr
) -> None:
    at = span(program(), TILE)
    unit, spoilt = load_units(indices + at, at < count, units)
    tl.store(out + at, load_float(rows + at // k * units + unit, at < count) + spoilt, at < count)


KERNELS = _place.name, _narrow.name, _pick.name


def _rows(values: Tensor, indices: Tensor, units: int, splits: bool) -> Tensor:
    batch, k = values.shape
    rows = values.new_zeros(batch, units, dtype=torch.float32)
    _place(batch, rows, values, indices, k, units, TILE=_TILE, num_warps=1)
    if values.dtype is torch.float32:
        return rows
    out = values.new_empty(batch * (1 + splits), units)
    _narrow(ceil_div(rows.numel(), 2048), out, rows, rows.numel(), SPLITS=splits, TILE=2048)
    return out


def product(out: Tensor, values: Tensor, indices: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    dense_product(_rows(values, indices, weight.shape[0], False), weight, bias, True, as_matrix(out))
    # A loser's row may hold NaN, which must not reach the result.
    gathered.product(out, values, indices, weight, bias, mends=True)


def dots(out: Tensor, a: Tensor, indices: Tensor, weight: Tensor) -> None:
    rows, count = dense_product(a, weight, None, False), out.numel()
    _pick(ceil_div(count, _TILE), out, rows, indices, count, indices.shape[1], weight.shape[0], TILE=_TILE)


def outer(out: Tensor, values: Tensor, indices: Tensor, a: Tensor) -> None:
    rows = _rows(values, indices, out.shape[0], True)
    torch.mm(rows.T, a if len(rows) == len(a) else a.repeat(2, 1), out=out)
