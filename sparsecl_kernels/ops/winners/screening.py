"""Exact float32 encoders for CPUs that multiply bfloat16 twice as fast, or more.

A bfloat16 product bounds every unit's score from above. Only the units whose bounds are high enough are
scored in float32. Where that leaves a top-k in doubt, it is found again in the plain way.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ...formats.ragged_winners import split_positions
from ...formats.winners import Winners
from ...runtime.extension import kernels
from ...runtime.op import contiguous
from .. import winners as ops
from ..dense.libraries import has_onednn
from ..selection import select_winners
from . import encoder
from .products import ragged_dots
from .ragged_encoder import Entries, Tile, all_above, just_below, largest, tiles

_FEWEST_ROWS, _FEWEST_FEATURES, _MOST_FEATURES = 192, 128, 1 << 16
_UNITS_PER_CANDIDATE = 80  # scoring a candidate costs what screening saves on about half as many units
_BLOCK_BYTES = 32_000_000  # of rounded weights at a time; the allocator keeps blocks up to this size
_POOL = 2  # how many times more bounds a batch's top-k keeps than it expects to score
_PROBE = 48, 256  # the rows and units that show what share would pass a threshold


def candidates_needed(x: Tensor, weight: Tensor, k: int) -> int:
    """How many units of a row to score, or 0 where screening would not pay."""
    width, features = weight.shape
    if not k or not _may_pay(x, features):
        return 0
    # Were scores normal: a bound's slack in standard deviations, and how many losers it lifts past the k-th.
    slack = 0.0036 * math.sqrt(features) + 0.035
    extra = k * math.expm1(slack * math.sqrt(2 * math.log(width / k)))
    count = math.ceil(k + extra + 4 * math.sqrt(extra) + 4)
    return count if count * _UNITS_PER_CANDIDATE <= width else 0


def screened_topk(
    x: Tensor, weight: Tensor, bias: Tensor | None, k: int, relu: bool, count: int
) -> tuple[Tensor, Tensor]:
    """The encoder's result for a matrix `x`, from `count` candidates a row."""
    candidates = _highest_bounds(x, weight, bias, count)
    scores = ops.winners_dots(x, candidates.indices, weight)
    best = select_winners(scores if bias is None else scores.add_(bias[candidates.indices]), k)
    values, indices = best.values, candidates.indices.gather(1, best.indices)

    unsure = (~(values.amin(1) > _unrounded(candidates.values.amin(1)))).nonzero()[:, 0]
    if len(unsure):
        values[unsure], indices[unsure] = encoder.topk_product(x[unsure], weight, bias, k, False, None, 0)
    return values.relu_() if relu else values, indices


def few_would_pass(x: Tensor, weight: Tensor, bias: Tensor | None, thresholds: Tensor) -> bool:
    """Whether screening a matrix `x` against `thresholds` would pay, to judge by some rows and units."""
    if len(weight) < 4 * _PROBE[1] or not _may_pay(x, weight.shape[1]):
        return False
    rows, units = (
        slice(None, None, len(each) // count) for each, count in zip((x, weight), _PROBE, strict=True)
    )
    probed = _bound_tiles(x[rows], weight[units], None if bias is None else bias[units])
    passed = all_above(probed, thresholds[units])
    return len(passed.values) * _UNITS_PER_CANDIDATE // 2 <= len(x[rows]) * len(weight[units])


def screened_above(x: Tensor, weight: Tensor, bias: Tensor | None, thresholds: Tensor) -> Entries:
    """The scores of a matrix `x` that pass `thresholds`."""
    # Rounding keeps the order, so a bound that passed reaches its rounded threshold.
    lowered = thresholds.bfloat16().float().nextafter(thresholds.new_tensor(-torch.inf))
    candidates = all_above(_bound_tiles(x, weight, bias), lowered).positions
    return _scored(x, weight, bias, candidates).above(thresholds[candidates % len(weight)])


def screened_largest(x: Tensor, weight: Tensor, bias: Tensor | None, k: int, count: int) -> Entries:
    """The `k` largest positive scores, on average, of each row of a matrix `x`, from about `count` a row."""
    wanted, pooled = k * len(x), _POOL * count * len(x)
    pool = largest(_bound_tiles(x, weight, bias), pooled)
    bounds = _unrounded(pool.values)

    # The highest bounds' scores give a floor, and then only the bounds that reach it need scores.
    first = select_winners(bounds, min(wanted + wanted // 8, len(bounds))).indices
    scored = _scored(x, weight, bias, pool.positions[first])
    floor = _floor(scored, wanted)
    needed = (bounds <= floor).logical_not_().index_fill_(0, first, False).nonzero()[:, 0]
    scores = torch.zeros_like(bounds).index_copy_(0, first, scored.values)
    scores.index_copy_(0, needed, _scored(x, weight, bias, pool.positions[needed]).values)
    found = Entries(scores, pool.positions).best(wanted).above(0)

    if len(bounds) < pooled or _floor(found, wanted) >= _unrounded(pool.lowest()):
        return found
    return largest(tiles(x, weight, bias), wanted)


def _floor(entries: Entries, count: int) -> Tensor:
    """A threshold that the `count` largest positive scores pass, to judge by these."""
    best = entries.best(count)
    return just_below(best.lowest().clamp(min=0)) if len(best.values) == count else best.values.new_zeros(())


def _scored(x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor) -> Entries:
    indices, lengths = split_positions(positions, (len(x), len(weight)))
    scores = ragged_dots(x, indices, weight, lengths)
    return Entries(scores if bias is None else scores.add_(bias.gather(0, indices)), positions)


def _unrounded(bounds: Tensor) -> Tensor:
    """Bounds that still hold, though the product was rounded to bfloat16."""
    bounds = bounds.float()
    return bounds + bounds.abs() / 128


def _may_pay(x: Tensor, features: int) -> bool:
    if x.dtype is not torch.float32 or not _FEWEST_FEATURES <= features <= _MOST_FEATURES:
        return False
    return x.numel() >= _FEWEST_ROWS * features and _bfloat16_is_fast()


def _bfloat16_is_fast() -> bool:
    features = set(kernels().matrix_features())
    return has_onednn() and ("amx_bf16" in features or {"avx512_bf16", "avx512_amd"} <= features)


def _with_bounds(matrix: Tensor, bias: Tensor | None, is_weight: bool, out: Tensor | None = None) -> Tensor:
    """The rounded rows and their bounds, in whole cache lines, and in the first rows of any `out`."""
    rows, features = matrix.shape
    padded = (features + 3 + 31) // 32 * 32
    out = matrix.new_empty((rows, padded), dtype=torch.bfloat16) if out is None else out[:rows]
    kernels().round_with_bounds(matrix.contiguous(), contiguous(bias), rows, features, padded, is_weight, out)
    return out


def _rounded_blocks(weight: Tensor, bias: Tensor | None, step: int) -> Iterator[tuple[int, Tensor]]:
    """Each block's first unit, and its rounded rows, which overwrite the last block's."""
    units = None
    for first in range(0, len(weight), step):
        block = slice(first, first + step)
        units = _with_bounds(weight[block], None if bias is None else bias[block], True, units)
        yield first, units


def _bound_tiles(x: Tensor, weight: Tensor, bias: Tensor | None) -> Iterator[Tile]:
    samples = _with_bounds(x, None, False)
    for first, units in _rounded_blocks(weight, bias, max(_BLOCK_BYTES // samples[0].nbytes, 1)):
        yield from tiles(samples, units, None, first, len(weight))


def _highest_bounds(x: Tensor, weight: Tensor, bias: Tensor | None, count: int) -> Winners:
    samples, best = _with_bounds(x, None, False), []
    for _, units in _rounded_blocks(weight, bias, max(_BLOCK_BYTES // samples[0].nbytes, count)):
        found = encoder.topk_product(samples, units, None, min(count, len(units)), False, None, 0)
        best.append(Winners(*found, len(units)))
        if len(best) > 1:
            best = [encoder.merged(best, count)]
    return best[0]
