"""The top-k encoder's forward for every back end: a dense product and a selection, a tile at a time."""

import math
from functools import partial

import torch
from torch import Tensor

from ...formats.winners import Winners
from .. import selection
from ..dense.quickest import quickest_linear
from ..products import as_matrix
from ..selection import select_winners

# The most that one chunk's dense rows take. A GPU needs thousands of rows to fill it.
_CPU_CHUNK_BYTES, _GPU_CHUNK_BYTES = 16 << 20, 256 << 20
# With fewer rows than this, a product would wait on the weights, so wider layers are cut into columns too.
_CPU_FEWEST_ROWS, _GPU_FEWEST_ROWS = 256, 1024
_COLUMNS_PER_WINNER = 8


def chunk_rows(like: Tensor, width: int) -> int:
    """How many dense rows of `width` to hold at a time."""
    budget = _CPU_CHUNK_BYTES if like.is_cpu else _GPU_CHUNK_BYTES
    return max(budget // max(width * like.element_size(), 1), 1)


def fits_one_chunk(x: Tensor, weight: Tensor) -> bool:
    return math.prod(x.shape[:-1]) <= chunk_rows(x, weight.shape[0])


def joined(parts: list[Tensor], like: Tensor) -> Tensor:
    """The chunks' results as one, with the leading dimensions of `like`."""
    whole = cat(parts, 0)
    return whole if like.dim() == 2 else whole.view(*like.shape[:-1], whole.shape[-1])


def tile_shape(x: Tensor, width: int, fewest_columns: int = 1) -> tuple[int, int]:
    """The rows and columns of the pre-activations of a matrix `x` to hold at a time."""
    fewest = min(x.shape[0], _CPU_FEWEST_ROWS if x.is_cpu else _GPU_FEWEST_ROWS)
    columns = min(max(chunk_rows(x, fewest), fewest_columns), width)
    return chunk_rows(x, columns), columns


def topk_product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    k: int,
    relu: bool,
    dead: Tensor | None,
    dead_k: int,
    magnitude: bool = False,
) -> tuple[Tensor, Tensor]:
    """Each row's `k` winners and, after them, its `dead_k` winners among the `dead` units."""
    if dead is None and not magnitude and fits_one_chunk(x, weight):
        return selection._select_winners(quickest_linear(x, weight, bias), None, k, relu)
    matrix = as_matrix(x)
    rows, columns = tile_shape(matrix, weight.shape[0], _COLUMNS_PER_WINNER * max(k, dead_k))
    chunks = (matrix,) if matrix.shape[0] <= rows else matrix.split(rows)
    counts = (k,) if dead is None else (k, dead_k)
    parts = [_encode(chunk, weight, bias, columns, dead, counts, relu, magnitude) for chunk in chunks]
    return joined([values for values, _ in parts], x), joined([indices for _, indices in parts], x)


magnitude_product = partial(topk_product, magnitude=True)


def _encode(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    columns: int,
    dead: Tensor | None,
    counts: tuple[int, ...],
    relu: bool,
    magnitude: bool,
) -> tuple[Tensor, Tensor]:
    if columns == weight.shape[0]:
        chosen = _select(quickest_linear(x, weight, bias), dead, counts, relu, magnitude)
    else:
        blocks = []
        for first in range(0, weight.shape[0], columns):
            own_bias, own_dead = (
                each if each is None else each[first : first + columns] for each in (bias, dead)
            )
            scores = quickest_linear(x, weight[first : first + columns], own_bias)
            blocks.append(_select(scores, own_dead, counts, False, magnitude))
            del scores  # before the next tile is made
        chosen = [
            merged(list(parts), count, relu, magnitude) for *parts, count in zip(*blocks, counts, strict=True)
        ]
    return cat([each.values for each in chosen], 1), cat([each.indices for each in chosen], 1)


def _select(
    scores: Tensor, dead: Tensor | None, counts: tuple[int, ...], relu: bool, magnitude: bool
) -> list[Winners]:
    select = partial(select_winners, relu=relu, magnitude=magnitude)
    chosen = [select(scores, min(counts[0], scores.shape[1]))]
    if dead is not None:
        scores.masked_fill_(~dead, 0 if magnitude else -torch.inf)
        chosen.append(select(scores, min(counts[1], scores.shape[1])))
    return chosen


def merged(blocks: list[Winners], k: int, relu: bool = False, magnitude: bool = False) -> Winners:
    """The `k` winners of blocks of units that lie side by side, from each block's own.

    The candidates stay in the units' order, so ties fall as they would in the whole row.
    """
    indices, width = [], 0
    for block in blocks:
        indices.append(block.indices + width)
        width += block.width
    best = select_winners(
        torch.cat([block.values for block in blocks], -1), k, relu=relu, magnitude=magnitude
    )
    return Winners(best.values, torch.cat(indices, -1).gather(-1, best.indices), width)


def cat(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)
