"""Products with sparse activations in Triton. No sum changes its order, so every call repeats."""

from functools import lru_cache
from types import ModuleType

import torch
from torch import Tensor

from ....runtime.gpu.costs import CACHE_BYTES, LAUNCH, MEMORY_BYTES, dense_microseconds, precision_of, size_of
from ....runtime.op import contiguous
from ...products import as_matrix, new_output
from ..encoder import topk_product as topk_product
from . import dense, gathered

_LARGEST_SCRATCH = 1 << 26  # elements; past it, dense rows must be in proportion to the winners


@lru_cache(maxsize=4096)
def _route(batch: int, k: int, units: int, features: int, precision: str, sorts: bool) -> ModuleType:
    """`dense` or `gathered`, which `sorts` the winners by unit for an outer product."""
    winners, size = batch * k, size_of(precision)
    if batch * units > max(_LARGEST_SCRATCH, 32 * winners):
        return gathered
    moved = 12 * batch * units + 16 * winners + 2 * batch * features * size
    placing = 4 * LAUNCH + moved / MEMORY_BYTES + k / 512
    parts = 2 if sorts and size == 2 else 1  # a half-precision outer product splits each row
    multiplying = dense_microseconds(parts * batch, units, features, precision)
    # Rows that are not aligned load an element at a time.
    gathering = LAUNCH + winners * max(features * size, 64) / CACHE_BYTES * (2 if features % 16 else 1)
    sorting = 16 * LAUNCH + 200 * winners / MEMORY_BYTES if sorts else 0
    return dense if placing + multiplying < gathering + sorting else gathered


def _matrix(tensor: Tensor) -> Tensor:
    return as_matrix(tensor.contiguous())


def winners_product(
    values: Tensor, indices: Tensor, weight: Tensor, bias: Tensor | None, sparse_grad: bool
) -> Tensor:
    (units, features), indices = weight.shape, _matrix(indices)
    out = new_output(values, features)
    if indices.shape[1] and not units:
        return out.fill_(torch.nan)
    route = _route(*indices.shape, units, features, precision_of(values.dtype), False)
    route.product(out, _matrix(values), indices, weight, contiguous(bias))
    return out


def winners_dots(a: Tensor, indices: Tensor, weight: Tensor) -> Tensor:
    (units, features), out, indices = weight.shape, a.new_empty(indices.shape), _matrix(indices)
    if not units:
        return out.fill_(torch.nan)
    _route(*indices.shape, units, features, precision_of(a.dtype), False).dots(
        out, as_matrix(a), indices, weight
    )
    return out


def winners_outer(values: Tensor, indices: Tensor, a: Tensor, units: int) -> Tensor:
    out, indices = values.new_empty(units, a.shape[-1]), _matrix(indices)
    if not (out.numel() and values.numel()):
        return out.zero_()
    route = _route(*indices.shape, *out.shape, precision_of(a.dtype), True)
    route.outer(out, _matrix(values), indices, as_matrix(a))
    return out
