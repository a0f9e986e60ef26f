"""The products for many winners, which cuBLAS does best on dense rows."""

import torch
import triton.language as tl
from torch import Tensor

from ....runtime.gpu.launch import ceil_div, kernel
from ....runtime.gpu.primitives import Pointer, Scalar, load_float, program, span
from ...products import as_matrix, dense_product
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


@kernel("count", "k", "units")
def _pick(
    out: Pointer, rows: Pointer, indices: Pointer, count: Scalar, k: Scalar, units: Scalar, TILE: tl.constexpr
) -> None:
    at = span(program(), TILE)
    unit, spoilt = load_units(indices + at, at < count, units)
    tl.store(out + at, load_float(rows + at // k * units + unit, at < count) + spoilt, at < count)


def _rows(values: Tensor, indices: Tensor, units: int) -> Tensor:
    batch, k = values.shape
    rows = values.new_zeros(batch, units, dtype=torch.float32)
    _place(batch, rows, values, indices, k, units, TILE=_TILE, num_warps=1)
    return rows.to(values.dtype)


def product(out: Tensor, values: Tensor, indices: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    dense_product(_rows(values, indices, weight.shape[0]), weight, bias, True, as_matrix(out))


def dots(out: Tensor, a: Tensor, indices: Tensor, weight: Tensor) -> None:
    rows, count = dense_product(a, weight, None, False), out.numel()
    _pick(ceil_div(count, _TILE), out, rows, indices, count, indices.shape[1], weight.shape[0], TILE=_TILE)


def outer(out: Tensor, values: Tensor, indices: Tensor, a: Tensor) -> None:
    torch.mm(_rows(values, indices, out.shape[0]).T, a, out=out)
