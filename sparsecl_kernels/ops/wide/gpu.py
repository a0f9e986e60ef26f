"""The wide ops in Triton. A warp owns its stripes, so additions keep their order and every call repeats."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...runtime.gpu.launch import ceil_div, kernel
from ...runtime.gpu.primitives import Pointer, Scalar, Tile, load_float, program, span
from ...runtime.op import contiguous
from ..products import as_matrix
from ..winners.gpu.indices import buckets, load_bucketed, load_units
from . import chunked, new_outer
from .chunked import wide_gradients as wide_gradients
from .chunked import wide_select as wide_select
from .wiring import FACTOR_A, FACTOR_B, GOLDEN, Wiring

_GOLDEN, _FACTOR_A, _FACTOR_B = (tl.constexpr(each) for each in (GOLDEN, FACTOR_A, FACTOR_B))
_TILE = {"WINNERS": 8, "STRIPES": 32, "num_warps": 1}
_CACHED_BYTES = 16 << 20


class Layer(NamedTuple):
    weight: Any
    words: Any
    seed: Any
    scale: Any
    width: Any
    in_features: Any
    out_features: Any
    fan_out: Any
    first_stripe: Any
    stripes: Any


def _layer(weight: Tensor | None, words: Tensor | None, seed: Tensor, wiring: Sequence[int]) -> Layer:
    sizes = Wiring(*wiring)
    return Layer(contiguous(weight), contiguous(words), seed, sizes.scale, sizes.width, *sizes)


@triton.jit
def _mix(word: Tile) -> Tile:
    word = (word ^ (word >> 16)) * _FACTOR_A
    word = (word ^ (word >> 13)) * _FACTOR_B
    return word ^ (word >> 16)


@triton.jit
def _start(layer: Layer, stripe: Tile) -> Tile:
    return (layer.first_stripe + stripe).to(tl.int64) * layer.out_features // layer.fan_out


@triton.jit
def _stripes(layer: Layer, stripe: Tile) -> tuple[Scalar, Scalar, Tile, Tile, Tile]:
    """What `wiring.py`'s hash needs of the seed and of each stripe, whatever the unit."""
    seed = tl.load(layer.seed)
    key0 = _mix(seed.to(tl.uint32) ^ _GOLDEN)
    key1 = _mix((seed >> 32).to(tl.uint32) ^ key0)
    start = _start(layer, stripe)
    size = (_start(layer, stripe + 1) - start).to(tl.uint32)
    return (
        key0,
        key1,
        _mix((layer.first_stripe + stripe).to(tl.uint32) ^ key1),
        start - _start(layer, stripe * 0),
        size,
    )


@triton.jit
def _synapses(
    layer: Layer, unit: Tile, stripe: Tile, hashed: tl.tuple, inside: Tile
) -> tuple[Tile, Tile, Tile]:
    """The output that each synapse reaches, its weight, and whether it exists."""
    key0, key1, salt, start, size = hashed
    first = _mix(unit.to(tl.uint32) ^ key0)
    word = (first ^ salt) * _FACTOR_A
    word = (word ^ (word >> 16) ^ _mix(first ^ key1)) * _FACTOR_B
    at, exists = unit * layer.stripes + stripe, inside & (stripe < layer.stripes)
    if layer.words is not None:
        exists &= (tl.load(layer.words + (at >> 5), exists, 0) >> (at & 31).to(tl.int32)) & 1 != 0
    if layer.weight is None:
        weight = tl.where(word >> 31 != 0, -layer.scale, layer.scale)
    else:
        weight = load_float(layer.weight + at, exists)
    return start + (((word << 1).to(tl.uint64) * size.to(tl.uint64)) >> 32).to(tl.int64), weight, exists


@kernel("k")
def _spread(
    sums: Pointer,
    values: Pointer,
    indices: Pointer,
    layer: Layer,
    k: Scalar,
    WINNERS: tl.constexpr,
    STRIPES: tl.constexpr,
) -> None:
    row, tile = program() // tl.cdiv(layer.stripes, STRIPES), program() % tl.cdiv(layer.stripes, STRIPES)
    stripe = span(tile, STRIPES)[None, :]
    hashed = _stripes(layer, stripe)
    for done in range(0, k, WINNERS):
        place = done + tl.arange(0, WINNERS)[:, None]
        unit, spoilt = load_units(indices + row * k + place, place < k, layer.in_features)
        value = load_float(values + row * k + place, place < k) + spoilt
        target, weight, exists = _synapses(layer, unit, stripe, hashed, place < k)
        # Atomic only so as not to wait for the old value.
        tl.atomic_add(sums + row * layer.width + target, value * weight, exists, sem="relaxed")


@kernel("k")
def _collect(
    out: Pointer,
    a: Pointer,
    indices: Pointer,
    layer: Layer,
    k: Scalar,
    WINNERS: tl.constexpr,
    STRIPES: tl.constexpr,
) -> None:
    row, place = program() // tl.cdiv(k, WINNERS), span(program() % tl.cdiv(k, WINNERS), WINNERS)[:, None]
    unit, spoilt = load_units(indices + row * k + place, place < k, layer.in_features)
    sums = tl.zeros((WINNERS, STRIPES), tl.float32)
    for tile in range(tl.cdiv(layer.stripes, STRIPES)):
        stripe = span(tile, STRIPES)[None, :]
        target, weight, exists = _synapses(layer, unit, stripe, _stripes(layer, stripe), place < k)
        sums += weight * load_float(a + row * layer.width + target, exists)
    tl.store(out + row * k + place, tl.sum(sums, 1, keep_dims=True) + spoilt, place < k)


@kernel("k", "slots")
def _sum_synapses(
    out: Pointer,
    values: Pointer,
    indices: Pointer,
    a: Pointer,
    rows: Pointer,
    starts: Pointer,
    order: Pointer,
    layer: Layer,
    k: Scalar,
    slots: Scalar,
    WINNERS: tl.constexpr,
    STRIPES: tl.constexpr,
) -> None:
    slot, tile = program() // tl.cdiv(layer.stripes, STRIPES), program() % tl.cdiv(layer.stripes, STRIPES)
    stripe = span(tile, STRIPES)[None, :]
    sums = tl.zeros((WINNERS, STRIPES), tl.float32)
    start, end = tl.load(starts + slot), tl.load(starts + slot + 1)
    if start < end:
        unit = (
            slot if rows is None else tl.minimum(tl.maximum(tl.load(rows + slot), 0), layer.in_features - 1)
        )
        target, _, exists = _synapses(layer, unit, stripe, _stripes(layer, stripe), stripe >= 0)
        for done in range(start, end, WINNERS):
            listed = done + tl.arange(0, WINNERS)[:, None]
            winner, value = load_bucketed(values, indices, order + listed, listed < end, slots)
            terms = value * load_float(a + winner // k * layer.width + target, exists & (listed < end))
            sums += tl.where(exists, terms, 0.0)
    tl.store(out + slot * layer.stripes + stripe, tl.sum(sums, 0, keep_dims=True), stripe < layer.stripes)


def wide_product(
    values: Tensor,
    indices: Tensor,
    at: Tensor | None,
    weight: Tensor | None,
    words: Tensor | None,
    seed: Tensor,
    wiring: Sequence[int],
    sparse_grad: bool,
) -> Tensor:
    if at is not None:
        return chunked.product_at(values, indices, at, weight, words, seed, wiring, sparse_grad)
    layer, k = _layer(weight, words, seed, wiring), values.shape[-1]
    sums = values.new_zeros(*values.shape[:-1], layer.width, dtype=torch.float32)
    if k and not layer.in_features:
        return sums.fill_(torch.nan).to(values.dtype)
    # Additions are quick while their outputs stay in the cache, so a launch takes only so many rows.
    rows = max(1, _CACHED_BYTES // (4 * layer.width))
    for part in zip(
        *(as_matrix(each.contiguous()).split(rows) for each in (sums, values, indices)), strict=True
    ):
        _spread(
            len(part[0]) * ceil_div(layer.stripes, 8),
            *part,
            layer,
            k,
            WINNERS=64,
            STRIPES=8,
            maxnreg=168,
            num_warps=1,
        )
    return sums.to(values.dtype)


def wide_dots(
    a: Tensor,
    indices: Tensor,
    at: Tensor | None,
    weight: Tensor | None,
    words: Tensor | None,
    seed: Tensor,
    wiring: Sequence[int],
) -> Tensor:
    if at is not None:
        return chunked.dots_at(a, indices, at, weight, words, seed, wiring)
    layer, k, out = _layer(weight, words, seed, wiring), indices.shape[-1], a.new_empty(indices.shape)
    if not layer.in_features:
        return out.fill_(torch.nan)
    _collect(
        len(as_matrix(a)) * ceil_div(k, _TILE["WINNERS"]),
        out,
        a.contiguous(),
        indices.contiguous(),
        layer,
        k,
        **_TILE,
    )
    return out


def wide_outer(
    values: Tensor,
    indices: Tensor,
    at: Tensor | None,
    a: Tensor,
    words: Tensor | None,
    seed: Tensor,
    wiring: Sequence[int],
    rows: Tensor | None,
) -> Tensor:
    if at is not None:
        return chunked.outer_at(values, indices, at, a, words, seed, wiring, rows)
    layer, out = _layer(None, words, seed, wiring), new_outer(values, wiring, rows)
    if not (out.numel() and values.numel()):
        return out.zero_()
    tensors = (
        out,
        values.contiguous(),
        indices.contiguous(),
        a.contiguous(),
        contiguous(rows),
        *buckets(indices, len(out)),
    )
    programs = len(out) * ceil_div(layer.stripes, 128)
    _sum_synapses(programs, *tensors, layer, values.shape[-1], len(out), WINNERS=2, STRIPES=128, num_warps=1)
    return out
