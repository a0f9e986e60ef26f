"""The wide ops with few outputs, for a back end whose kernels know only whole rows of them.

Each function takes its op's arguments, and calls the dense form on a bounded number of rows at a time.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from ...formats.winners import Winners
from .. import wide
from ..products import as_matrix
from ..selection import select_winners
from ..winners.encoder import chunk_rows, joined
from .wiring import Wiring


def _chunks(wiring: Sequence[int], *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    rows = chunk_rows(tensors[0], Wiring(*wiring).width)
    return zip(*(as_matrix(each).split(rows) for each in tensors), strict=True)


def _spread(a: Tensor, at: Tensor, wiring: Sequence[int]) -> Tensor:
    return Winners(a, at, Wiring(*wiring).width).to_dense()


def wide_select(values: Tensor, indices: Tensor, k: int, *layer: Any) -> tuple[Tensor, Tensor]:
    chunks = _chunks(layer[3], values, indices)
    parts = [select_winners(wide.wide_product(*chunk, None, *layer), k) for chunk in chunks]
    return joined([each.values for each in parts], values), joined([each.indices for each in parts], values)


def product_at(values: Tensor, indices: Tensor, at: Tensor, *layer: Any) -> Tensor:
    chunks = _chunks(layer[3], values, indices, at)
    return joined([wide.wide_product(*chunk, None, *layer).gather(1, at) for *chunk, at in chunks], values)


def dots_at(a: Tensor, indices: Tensor, at: Tensor, *layer: Any) -> Tensor:
    chunks = _chunks(layer[3], a, at, indices)
    return joined(
        [wide.wide_dots(_spread(a, at, layer[3]), units, None, *layer) for a, at, units in chunks], a
    )


def outer_at(values: Tensor, indices: Tensor, at: Tensor, a: Tensor, *layer: Any) -> Tensor:
    chunks = _chunks(layer[2], values, indices, a, at)
    parts = (wide.wide_outer(*chunk, None, _spread(a, at, layer[2]), *layer) for *chunk, a, at in chunks)
    total = next(parts)
    for part in parts:
        total += part
    return total
