"""The wide ops with few outputs, for a back end whose kernels know only whole rows of them.

Each function takes its op's arguments, and calls the dense form on a bounded number of rows at a time.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from ...formats.winners import Winners
from .. import selection, wide
from ..products import as_matrix
from ..winners.encoder import chunk_rows, joined
from .wiring import Wiring


def _chunks(wiring: Sequence[int], *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    rows = chunk_rows(tensors[0], Wiring(*wiring).width)
    matrices = tuple(map(as_matrix, tensors))
    if matrices[0].shape[0] <= rows:
        return iter([matrices])
    return zip(*(each.split(rows) for each in matrices), strict=True)


def _spread(a: Tensor, at: Tensor, wiring: Sequence[int]) -> Tensor:
    return Winners(a, at, Wiring(*wiring).width).to_dense()


def wide_select(values: Tensor, indices: Tensor, k: int, *layer: Any) -> tuple[Tensor, Tensor]:
    chunks = _chunks(layer[3], values, indices)
    parts = [
        selection._select_winners(wide.wide_product(*chunk, None, *layer), None, k, False) for chunk in chunks
    ]
    return joined([each[0] for each in parts], values), joined([each[1] for each in parts], values)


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


def wide_gradients(
    values: Tensor, indices: Tensor, at: Tensor | None, a: Tensor, weight: Tensor, *rest: Any
) -> tuple[Tensor, Tensor]:
    """For a back end with a kernel for each."""
    *wiring, rows, slots = rest
    return wide.wide_dots(a, indices, at, weight, *wiring), wide.wide_outer(
        values, slots, at, a, *wiring, rows
    )
