"""The largest absent entries of a matrix that is made, and forgotten, a strip of rows at a time."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ...formats.pattern import Pattern, entry_rows
from ..selection import topk_mask

_STRIP = 1 << 22  # entries


def strips_of(pattern: Pattern, k: int) -> Iterator[tuple[slice, Tensor]]:
    """The rows of each strip, and where the pattern's entries lie in it once it is flattened.

    A strip has at least `k` entries, so that merging with the best so far at most doubles the work.
    """
    rows, columns = pattern.shape
    step = -(-max(_STRIP, k) // max(columns, 1))
    for first in range(0, rows, step):
        crow = pattern.crow[first : first + step + 1]
        col = pattern.col[int(crow[0]) : int(crow[-1])]
        yield slice(first, min(first + step, rows)), entry_rows(crow - crow[0], len(col)) * columns + col


def largest_absent(magnitudes_of: Callable[[slice], Tensor], pattern: Pattern, k: int) -> Tensor:
    """As `topk_gradient` gives them. `magnitudes_of(rows)` is a new matrix with no negative number."""
    best = positions = pattern.col.new_empty(0, dtype=torch.int64)
    for rows, present in strips_of(pattern, k) if k else ():
        strip = magnitudes_of(rows).flatten().index_fill_(0, present, -1)
        both = torch.cat([best.to(strip.dtype), strip])
        chosen = largest(both, k)
        earlier, later = chosen.tensor_split([int((chosen < len(best)).sum())])
        positions = torch.cat([positions[earlier], later + (rows.start * pattern.shape[1] - len(best))])
        best = both[chosen]
    return as_indices(positions, pattern.shape[1])


def largest(values: Tensor, k: int) -> Tensor:
    """The ascending indices of the `k` largest, or of all if there are no more."""
    return topk_mask(values, min(k, len(values))).to_bool().nonzero()[:, 0]


def as_indices(positions: Tensor, columns: int) -> Tensor:
    return torch.stack([positions // max(columns, 1), positions % max(columns, 1)])
