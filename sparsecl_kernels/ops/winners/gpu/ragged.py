"""Winners of varying count in Triton. No sum changes its order, so every call repeats."""

import torch
import triton.language as tl
from torch import Tensor

from ....formats.ragged_winners import entry_rows
from ....formats.winners import bounded_indices, spoiled
from ....runtime.gpu.launch import ceil_div, kernel
from ....runtime.gpu.primitives import Pointer, Scalar, load_float, program, span
from ....runtime.gpu.proven import may_run
from ....runtime.op import contiguous
from ...products import as_matrix
from .. import reference
from ..rows import new_table
from .indices import buckets, load_units

_SCORES = 2048  # that a program compares


@kernel("count", "height")
def _sum_segments(
    out: Pointer,
    values: Pointer,
    rows: Pointer,
    starts: Pointer,
    table: Pointer,
    bias: Pointer,
    count: Scalar,
    height: Scalar,
    features: Scalar,
    ENTRIES: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """Row s of `out` is the sum of `values * table[rows]` over the entries from `starts[s]` to the next."""
    tiles = tl.cdiv(features, FEATURES)
    segment, feature = program() // tiles, span(program() % tiles, FEATURES)
    begin, end = tl.maximum(tl.load(starts + segment), 0), tl.minimum(tl.load(starts + segment + 1), count)
    sums = tl.zeros((ENTRIES, FEATURES), tl.float32)
    for done in range(begin, end, ENTRIES):
        entry = done + tl.arange(0, ENTRIES)[:, None]
        row, spoilt = load_units(rows + entry, entry < end, height)
        inside = (entry < end) & (feature < features)[None, :]
        factor = load_float(values + entry, entry < end) + spoilt
        sums += factor * load_float(table + row * features + feature[None, :], inside)
    total = tl.sum(sums, 0)
    if bias is not None:
        total += load_float(bias + feature, feature < features)
    tl.store(out + segment * features + feature, total, feature < features)


@kernel("count", "units")
def _dot_pairs(
    out: Pointer,
    a: Pointer,
    rows: Pointer,
    indices: Pointer,
    weight: Pointer,
    count: Scalar,
    units: Scalar,
    features: Scalar,
    ENTRIES: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    entry = span(program(), ENTRIES)
    row = tl.load(rows + entry, entry < count, 0)
    unit, spoilt = load_units(indices + entry, entry < count, units)
    sums = tl.zeros((ENTRIES, FEATURES), tl.float32)
    for done in range(0, features, FEATURES):
        feature = done + tl.arange(0, FEATURES)[None, :]
        inside = (entry < count)[:, None] & (feature < features)
        sample = load_float(a + row[:, None] * features + feature, inside)
        sums += sample * load_float(weight + unit[:, None] * features + feature, inside)
    tl.store(out + entry, tl.sum(sums, 1) + spoilt, entry < count)


@kernel("count", "width")
def _pass_thresholds(
    ends: Pointer,
    positions: Pointer,
    scores: Pointer,
    thresholds: Pointer,
    count: Scalar,
    width: Scalar,
    MAGNITUDE: tl.constexpr,
    SCORES: tl.constexpr,
) -> None:
    """Counts a tile's passing scores in `ends` or, once the counts are summed, lists them in `positions`."""
    tiles = tl.cdiv(width, SCORES)
    first, unit = program() // tiles * width, span(program() % tiles, SCORES)
    score = load_float(scores + first + unit, unit < width)
    rank = tl.abs(score) if MAGNITUDE else score
    passes = tl.where(rank <= tl.load(thresholds + unit, unit < width, 0.0), 0, 1)
    if positions is None:
        tl.store(ends + program(), tl.sum(passes))
    else:
        place = tl.load(ends + program()) - tl.sum(passes) + tl.cumsum(passes, 0) - 1
        tl.store(positions + place, first + unit, (passes != 0) & (place < count))


def _tile(features: int) -> dict[str, int]:
    across = 4 if features <= 16 else 64 if features <= 128 else 256
    return {"ENTRIES": min(1024 // across, 32), "FEATURES": across, "num_warps": 2}


def _summed(values: Tensor, rows: Tensor, starts: Tensor, table: Tensor, bias: Tensor | None) -> Tensor:
    (height, features), tile = table.shape, _tile(table.shape[1])
    out = values.new_empty(len(starts) - 1, features)
    if len(values) and not height:
        return out.fill_(torch.nan)
    tensors = out, values.contiguous(), rows.contiguous(), starts, table.contiguous(), contiguous(bias)
    programs = len(out) * ceil_div(features, tile["FEATURES"])
    _sum_segments(programs, *tensors, len(values), height, features, **tile)
    return out


def ragged_product(
    values: Tensor, indices: Tensor, weight: Tensor, bias: Tensor | None, sparse_grad: bool, lengths: Tensor
) -> Tensor:
    if not may_run(_sum_segments.name):
        return reference.ragged_product(values, indices, weight, bias, sparse_grad, lengths)
    starts = torch.nn.functional.pad(lengths.flatten().cumsum(0), (1, 0))
    return _summed(values, indices, starts, weight, bias).view(*lengths.shape, weight.shape[1])


def ragged_dots(a: Tensor, indices: Tensor, weight: Tensor, lengths: Tensor) -> Tensor:
    if not may_run(_dot_pairs.name):
        return reference.ragged_dots(a, indices, weight, lengths)
    (units, features), count, out = weight.shape, len(indices), a.new_empty(indices.shape)
    if not (units and lengths.numel()):
        return out.fill_(torch.nan)
    tensors = out, a.contiguous(), entry_rows(lengths, count), indices.contiguous(), weight.contiguous()
    tile = _tile(features)
    _dot_pairs(ceil_div(count, tile["ENTRIES"]), *tensors, count, units, features, **tile)
    return out


def ragged_outer(
    values: Tensor, indices: Tensor, a: Tensor, units: int, transposed: bool, lengths: Tensor
) -> Tensor:
    if not may_run(_sum_segments.name):
        return reference.ragged_outer(values, indices, a, units, transposed, lengths)
    starts, order = buckets(indices, units)
    factors, rows = spoiled(values, bounded_indices(indices, units)[1]), entry_rows(lengths, len(indices))
    out = _summed(factors[order], rows[order], starts, as_matrix(a), None)
    return new_table(out, units, a.shape[-1], True).copy_(out) if transposed else out


def passing(scores: Tensor, thresholds: Tensor, magnitude: bool) -> Tensor:
    if not may_run(_pass_thresholds.name):
        return reference.passing(scores, thresholds, magnitude)
    (rows, width), inputs = as_matrix(scores).shape, (scores.contiguous(), thresholds.contiguous())
    ends = scores.new_empty(rows * ceil_div(width, _SCORES), dtype=torch.int64)
    settings = {"MAGNITUDE": magnitude, "SCORES": _SCORES}
    _pass_thresholds(len(ends), ends, None, *inputs, 0, width, **settings)
    count = int(ends.cumsum_(0)[-1]) if len(ends) and not ends.is_meta else 0
    positions = ends.new_empty(count)
    _pass_thresholds(len(ends), ends, positions, *inputs, count, width, **settings)
    return positions
