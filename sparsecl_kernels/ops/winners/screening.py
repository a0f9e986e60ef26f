"""An exact float32 top-k encoder for CPUs that multiply bfloat16 twice as fast, or more.

A bfloat16 product bounds every unit's score from above. Only the units with the highest bounds are scored in
float32, and a row whose k-th score does not beat all the other bounds is encoded again in the plain way.
"""

import math

import torch
from torch import Tensor

from ...formats.winners import Winners
from ...runtime.extension import kernels
from ...runtime.op import contiguous
from .. import winners as ops
from ..dense.libraries import has_onednn
from ..selection import select_winners
from . import encoder

_FEWEST_ROWS, _FEWEST_FEATURES, _MOST_FEATURES = 192, 128, 1 << 16
_UNITS_PER_CANDIDATE = 80  # scoring a candidate costs what screening saves on about half as many units
_BLOCK_BYTES = 32_000_000  # of rounded weights at a time; the allocator keeps blocks up to this size


def candidates_needed(x: Tensor, weight: Tensor, k: int) -> int:
    """How many units of a row to score, or 0 where screening would not pay."""
    width, features = weight.shape
    if x.dtype is not torch.float32 or not _FEWEST_FEATURES <= features <= _MOST_FEATURES:
        return 0
    if not k or x.numel() < _FEWEST_ROWS * features or not _bfloat16_is_fast():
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

    lowest = candidates.values.amin(1).float()
    unsure = (~(values.amin(1) > lowest + lowest.abs() / 128)).nonzero()[:, 0]  # the product was rounded too
    if len(unsure):
        values[unsure], indices[unsure] = encoder.topk_product(x[unsure], weight, bias, k, False, None, 0)
    return values.relu_() if relu else values, indices


def _bfloat16_is_fast() -> bool:
    features = kernels().matrix_features()
    return has_onednn() and ("amx_bf16" in features or {"avx512_bf16", "avx512_amd"} <= features)


def _with_bounds(matrix: Tensor, bias: Tensor | None, is_weight: bool, out: Tensor | None = None) -> Tensor:
    """The rounded rows and their bounds, in whole cache lines, and in the first rows of any `out`."""
    rows, features = matrix.shape
    padded = (features + 3 + 31) // 32 * 32
    out = matrix.new_empty((rows, padded), dtype=torch.bfloat16) if out is None else out[:rows]
    kernels().round_with_bounds(matrix.contiguous(), contiguous(bias), rows, features, padded, is_weight, out)
    return out


def _highest_bounds(x: Tensor, weight: Tensor, bias: Tensor | None, count: int) -> Winners:
    samples, units, best = _with_bounds(x, None, False), None, []
    step = max(_BLOCK_BYTES // samples[0].nbytes, count)
    for first in range(0, len(weight), step):
        block = slice(first, first + step)
        units = _with_bounds(weight[block], None if bias is None else bias[block], True, units)
        found = encoder.topk_product(samples, units, None, min(count, len(units)), False, None, 0)
        best.append(Winners(*found, len(units)))
        if len(best) > 1:
            best = [encoder.merged(best, count)]
    return best[0]
