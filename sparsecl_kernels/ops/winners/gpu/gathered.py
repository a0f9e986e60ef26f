"""The products for few winners, which read only those winners' rows."""

import triton.language as tl
from torch import Tensor

from ....runtime.gpu.launch import ceil_div, kernel
from ....runtime.gpu.primitives import Pointer, Scalar, load_float, program, span
from ....runtime.gpu.proven import may_run
from .indices import buckets, load_bucketed, load_units

_BUSY_WARPS = 2048  # with fewer, a GPU waits on each one's loads
_SHARED_SUMS = "winners.sums shared among warps"


@kernel("k", "units")
def _gather_rows(
    out: Pointer,
    values: Pointer,
    indices: Pointer,
    weight: Pointer,
    bias: Pointer,
    k: Scalar,
    units: Scalar,
    features: Scalar,
    MENDS: tl.constexpr,
    WINNERS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    row, feature = (
        program() // tl.cdiv(features, FEATURES),
        span(program() % tl.cdiv(features, FEATURES), FEATURES),
    )
    if MENDS:
        finite = tl.abs(load_float(out + row * features + feature, feature < features)) < float("inf")
        if tl.min(finite.to(tl.int32)) != 0:
            return
    sums = tl.zeros((WINNERS, FEATURES), tl.float32)
    for done in range(0, k, WINNERS):
        place = done + tl.arange(0, WINNERS)[:, None]
        unit, spoilt = load_units(indices + row * k + place, place < k, units)
        rows = load_float(
            weight + unit * features + feature[None, :], (place < k) & (feature < features)[None, :]
        )
        sums += (load_float(values + row * k + place, place < k) + spoilt) * rows
    total = tl.sum(sums, 0)
    if bias is not None:
        total += load_float(bias + feature, feature < features)
    tl.store(out + row * features + feature, total, feature < features)


@kernel("k", "units")
def _dot_rows(
    out: Pointer,
    a: Pointer,
    indices: Pointer,
    weight: Pointer,
    k: Scalar,
    units: Scalar,
    features: Scalar,
    WINNERS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    row, place = program() // tl.cdiv(k, WINNERS), span(program() % tl.cdiv(k, WINNERS), WINNERS)
    unit, spoilt = load_units(indices + row * k + place, place < k, units)
    sums = tl.zeros((WINNERS, FEATURES), tl.float32)
    for done in range(0, features, FEATURES):
        feature = done + tl.arange(0, FEATURES)[None, :]
        rows = load_float(
            weight + unit[:, None] * features + feature, (place < k)[:, None] & (feature < features)
        )
        sums += rows * load_float(a + row * features + feature, feature < features)
    tl.store(out + row * k + place, tl.sum(sums, 1) + spoilt, place < k)


@kernel("k", "units")
def _sum_buckets(
    out: Pointer,
    values: Pointer,
    indices: Pointer,
    a: Pointer,
    starts: Pointer,
    order: Pointer,
    k: Scalar,
    units: Scalar,
    features: Scalar,
    WINNERS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    unit, feature = (
        program() // tl.cdiv(features, FEATURES),
        span(program() % tl.cdiv(features, FEATURES), FEATURES),
    )
    sums, end = tl.zeros((WINNERS, FEATURES), tl.float32), tl.load(starts + unit + 1)
    for done in range(tl.load(starts + unit), end, WINNERS):
        slot = done + tl.arange(0, WINNERS)[:, None]
        winner, value = load_bucketed(values, indices, order + slot, slot < end, units)
        sums += value * load_float(
            a + winner // k * features + feature[None, :], (slot < end) & (feature < features)[None, :]
        )
    tl.store(out + unit * features + feature, tl.sum(sums, 0), feature < features)


def _tile(sums: int, terms: int, features: int) -> dict[str, int]:
    """A warp takes a few rows, 16 bytes a thread of each where it can. Many warps share a rare, long sum."""
    rare = sums * ceil_div(features, 256) < _BUSY_WARPS and terms > 32
    warps = 8 if rare and may_run(_SHARED_SUMS) else 1
    across = 4 if features <= 16 else 64 if features <= 128 or warps > 1 else 256
    return {"WINNERS": min(1024 // across, 32) * warps, "FEATURES": across, "num_warps": warps}


def product(
    out: Tensor, values: Tensor, indices: Tensor, weight: Tensor, bias: Tensor | None, mends: bool = False
) -> None:
    """With `mends`, only the stretches of `out` that hold a NaN or an infinity."""
    (batch, k), (units, features) = values.shape, weight.shape
    tile = _tile(batch, k, features)
    programs = batch * ceil_div(features, tile["FEATURES"])
    _gather_rows(
        programs, out, values, indices, weight.contiguous(), bias, k, units, features, MENDS=mends, **tile
    )


def dots(out: Tensor, a: Tensor, indices: Tensor, weight: Tensor) -> None:
    (batch, k), (units, features) = indices.shape, weight.shape
    tile = _tile(batch, 0, features)
    if batch * k < 4 * _BUSY_WARPS and features > 1024 and may_run(_SHARED_SUMS):
        tile = {"WINNERS": 2, "FEATURES": 2048, "num_warps": 4}
    programs = batch * ceil_div(k, tile["WINNERS"])
    _dot_rows(programs, out, a.contiguous(), indices, weight.contiguous(), k, units, features, **tile)


def outer(out: Tensor, values: Tensor, indices: Tensor, a: Tensor) -> None:
    units, features = out.shape
    tile = _tile(units, values.numel() // units, features)
    tensors = out, values, indices, a.contiguous(), *buckets(indices, units)
    _sum_buckets(
        units * ceil_div(features, tile["FEATURES"]), *tensors, values.shape[1], units, features, **tile
    )
