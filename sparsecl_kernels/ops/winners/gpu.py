"""Products with sparse activations in Triton. No float is added atomically, so every call repeats."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...runtime.gpu.launch import ceil_div, kernel
from ...runtime.gpu.primitives import Pointer, Scalar, Tile, load_float, program, span
from ...runtime.op import contiguous
from ..products import as_matrix, new_output
from .encoder import topk_product as topk_product


@triton.jit
def load_units(indices: Pointer, inside: Tile, units: Scalar) -> tuple[Tile, Tile]:
    """The indices, in range, and what to add to their terms: 0, or NaN for one that was not."""
    index = tl.load(indices, inside, 0)
    unit = tl.minimum(tl.maximum(index, 0), units - 1)
    return unit, tl.where(unit == index, 0.0, float("nan"))


def buckets(indices: Tensor, units: int) -> tuple[Tensor, Tensor]:
    """Where each unit's winners start in a list of their flat positions, in order, and that list."""
    ordered, order = indices.flatten().clamp(0, units - 1).int().sort(stable=True)
    return torch.searchsorted(
        ordered, torch.arange(units + 1, dtype=torch.int32, device=indices.device)
    ), order


@triton.jit
def load_bucketed(
    values: Pointer, indices: Pointer, order: Pointer, inside: Tile, units: Scalar
) -> tuple[Tile, Tile]:
    """The flat positions of some of a bucket's winners, and their values."""
    winner = tl.load(order, inside, 0)
    return winner, load_float(values + winner, inside) + load_units(indices + winner, inside, units)[1]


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
    WINNERS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    row, feature = (
        program() // tl.cdiv(features, FEATURES),
        span(program() % tl.cdiv(features, FEATURES), FEATURES),
    )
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


def _tile(features: int) -> dict[str, int]:
    """A warp takes a few rows, 16 bytes a thread of each where they are wide enough."""
    return (
        {"WINNERS": 32, "FEATURES": 4, "num_warps": 1}
        if features <= 16
        else {"WINNERS": 4, "FEATURES": 256, "num_warps": 1}
    )


def winners_product(
    values: Tensor, indices: Tensor, weight: Tensor, bias: Tensor | None, sparse_grad: bool
) -> Tensor:
    (units, features), k = weight.shape, values.shape[-1]
    out, tile = new_output(values, features), _tile(features)
    if k and not units:
        return out.fill_(torch.nan)
    tensors = out, values.contiguous(), indices.contiguous(), weight.contiguous(), contiguous(bias)
    _gather_rows(
        len(as_matrix(values)) * ceil_div(features, tile["FEATURES"]), *tensors, k, units, features, **tile
    )
    return out


def winners_dots(a: Tensor, indices: Tensor, weight: Tensor) -> Tensor:
    (units, features), k = weight.shape, indices.shape[-1]
    out, tile = a.new_empty(indices.shape), _tile(features)
    if not units:
        return out.fill_(torch.nan)
    tensors = out, a.contiguous(), indices.contiguous(), weight.contiguous()
    _dot_rows(len(as_matrix(a)) * ceil_div(k, tile["WINNERS"]), *tensors, k, units, features, **tile)
    return out


def winners_outer(values: Tensor, indices: Tensor, a: Tensor, units: int) -> Tensor:
    features, k = a.shape[-1], values.shape[-1]
    out, tile = values.new_empty(units, features), _tile(features)
    if not (out.numel() and values.numel()):
        return out.zero_()
    tensors = out, values.contiguous(), indices.contiguous(), a.contiguous(), *buckets(indices, units)
    _sum_buckets(units * ceil_div(features, tile["FEATURES"]), *tensors, k, units, features, **tile)
    return out
