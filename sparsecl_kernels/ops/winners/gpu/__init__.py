"""Products with sparse activations in Triton. No sum changes its order, so every call repeats."""

from functools import lru_cache
from types import ModuleType

import torch
from torch import Tensor

from ....runtime.gpu.cards import Card, card_of
from ....runtime.gpu.costs import LAUNCH, dense_microseconds, precision_of, size_of
from ....runtime.gpu.proven import may_run
from ....runtime.op import contiguous
from ...products import as_matrix, new_output
from ..encoder import magnitude_product as magnitude_product
from ..encoder import topk_product as topk_product
from ..ragged_encoder import batch_topk_product as batch_topk_product
from ..ragged_encoder import passing_winners as passing_winners
from ..ragged_encoder import threshold_product as threshold_product
from ..reference import winners_of_rows as winners_of_rows
from ..reference import winners_to_rows as winners_to_rows
from . import dense, gathered
from .ragged import passing as passing
from .ragged import ragged_dots as ragged_dots
from .ragged import ragged_outer as ragged_outer
from .ragged import ragged_product as ragged_product

_LARGEST_SCRATCH = 1 << 26  # elements; past it, dense rows must be in proportion to the winners


@lru_cache(maxsize=4096)
def _cheaper(
    card: Card, batch: int, k: int, units: int, features: int, precision: str, sorts: bool
) -> ModuleType:
    """`dense` or `gathered`, which `sorts` the winners by unit for an outer product."""
    winners, size = batch * k, size_of(precision)
    if batch * units > max(_LARGEST_SCRATCH, 32 * winners):
        return gathered
    moved = 12 * batch * units + 16 * winners + 2 * batch * features * size
    placing = 4 * LAUNCH + moved / card.memory_bytes + k / 512
    parts = 2 if sorts and size == 2 else 1  # a half-precision outer product splits each row
    multiplying = dense_microseconds(card, parts * batch, units, features, precision)
    # Rows that are not aligned load an element at a time.
    gathering = LAUNCH + winners * max(features * size, 64) / card.cache_bytes * (2 if features % 16 else 1)
    sorting = 16 * LAUNCH + 200 * winners / card.memory_bytes if sorts else 0
    return dense if placing + multiplying < gathering + sorting else gathered


def _route(lead: Tensor, indices: Tensor, units: int, features: int, sorts: bool) -> ModuleType:
    if not may_run(*dense.KERNELS):
        return gathered
    card, precision = card_of(lead.get_device()), precision_of(lead.dtype)
    return _cheaper(card, *indices.shape, units, features, precision, sorts)


def _matrix(tensor: Tensor) -> Tensor:
    return as_matrix(tensor.contiguous())


def winners_product(
    values: Tensor, indices: Tensor, weight: Tensor, bias: Tensor | None, sparse_grad: bool
) -> Tensor:
    (units, features), indices = weight.shape, _matrix(indices)
    out = new_output(values, features)
    if indices.shape[1] and not units:
        return out.fill_(torch.nan)
    route = _route(values, indices, units, features, False)
    route.product(out, _matrix(values), indices, weight, contiguous(bias))
    return out


def winners_dots(a: Tensor, indices: Tensor, weight: Tensor) -> Tensor:
    (units, features), out, indices = weight.shape, a.new_empty(indices.shape), _matrix(indices)
    if not units:
        return out.fill_(torch.nan)
    _route(a, indices, units, features, False).dots(out, as_matrix(a), indices, weight)
    return out


def winners_outer(values: Tensor, indices: Tensor, a: Tensor, units: int) -> Tensor:
    out, indices = values.new_empty(units, a.shape[-1]), _matrix(indices)
    if not (out.numel() and values.numel()):
        return out.zero_()
    route = _route(a, indices, units, a.shape[-1], True)
    route.outer(out, _matrix(values), indices, as_matrix(a))
    return out
