"""The encoders whose rows differ in their number of winners, for every back end.

Scores are made a tile at a time, and only those that pass a threshold are kept, under their flat positions in
the whole matrix. For a top-k of the batch, that threshold rises to the k-th best so far.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ...formats.ragged_winners import split_positions
from ...runtime.precision import widened
from .. import winners as ops
from ..dense.quickest import quickest_linear
from ..products import as_matrix
from ..selection import select_winners
from .encoder import cat, tile_shape

Ragged = tuple[Tensor, Tensor, Tensor]


class Entries(NamedTuple):
    """Scores `(n,)`, and their flat positions."""

    values: Tensor
    positions: Tensor

    def at(self, chosen: Tensor) -> "Entries":
        return Entries(self.values.gather(0, chosen), self.positions.gather(0, chosen))

    def above(self, threshold: Tensor | float) -> "Entries":
        """Those that are NaN or above `threshold`, one for all or for each."""
        return self.at((widened(self.values) <= threshold).logical_not_().nonzero()[:, 0])

    def best(self, count: int) -> "Entries":
        """The `count` largest, still in order. The first wins a tie."""
        return self if len(self.values) <= count else self.at(select_winners(self.values, count).indices)

    def lowest(self) -> Tensor:
        """The value that ranks last. NaN ranks first, like infinity."""
        return widened(self.values).nan_to_num(torch.inf, torch.inf, -torch.inf).amin()

    def ragged(self, x: Tensor, width: int) -> Ragged:
        return self.values, *split_positions(self.positions, (*x.shape[:-1], width))


class Tile(NamedTuple):
    """Scores, from `row` and `unit` on, of a matrix of `width` units."""

    scores: Tensor
    row: int
    unit: int
    width: int

    def at(self, chosen: Tensor) -> Entries:
        """The entries at flat positions within the tile."""
        columns, positions = self.scores.shape[1], chosen + (self.row * self.width + self.unit)
        if columns < self.width:
            positions += chosen // columns * (self.width - columns)
        return Entries(self.scores.flatten().gather(0, chosen), positions)

    def above(self, thresholds: Tensor) -> Entries:
        """`thresholds` has one for each unit of the whole matrix."""
        return self.at(ops.passing(self.scores, thresholds[self.unit :][: self.scores.shape[1]], False))


def tiles(x: Tensor, weight: Tensor, bias: Tensor | None, first: int = 0, width: int = 0) -> Iterator[Tile]:
    """The tiles, at least one, of `linear(x, weight, bias)` for a matrix `x`.

    `weight` may be a block of a layer of `width` units, from unit `first` on.
    """
    rows, columns = tile_shape(x, len(weight))
    for unit in range(0, max(len(weight), 1), max(columns, 1)):
        block = weight[unit : unit + columns], None if bias is None else bias[unit : unit + columns]
        for row in range(0, max(len(x), 1), rows):
            yield Tile(quickest_linear(x[row : row + rows], *block), row, first + unit, width or len(weight))


def in_order(parts: list[Entries]) -> Entries:
    """Parts that each ascend, as one that does."""
    parts = [part for part in parts if len(part.values)] or parts[:1]
    whole = Entries(cat([part.values for part in parts], 0), cat([part.positions for part in parts], 0))
    if all(before.positions[-1] < after.positions[0] for before, after in pairwise(parts)):
        return whole
    positions, order = whole.positions.sort()
    return Entries(whole.values.gather(0, order), positions)


def all_above(scores: Iterable[Tile], thresholds: Tensor) -> Entries:
    return in_order(list(map(partial(Tile.above, thresholds=thresholds), scores)))


def largest(scores: Iterable[Tile], count: int) -> Entries:
    """The `count` largest positive scores, or all if they are fewer."""
    kept: list[Entries] = []
    floor = None  # a score must reach it to win
    for tile in scores:
        if floor is not None:
            kept.append(tile.above(just_below(floor).expand(tile.width)))
        else:
            best = select_winners(tile.scores.flatten(), min(count, tile.scores.numel()))
            kept.append(tile.at(best.indices).above(0))
        del tile  # before the next is made
        # Waiting for twice the count keeps the cost of selecting in proportion to what passes.
        if 0 < count * (1 if floor is None else 2) <= sum(len(part.values) for part in kept):
            kept = [in_order(kept).best(count)]
            floor = kept[0].lowest()
    return in_order(kept).best(count)


def just_below(floor: Tensor) -> Tensor:
    """The threshold that a positive `floor` itself passes."""
    return floor.nextafter(floor.new_zeros(()))


def passing_winners(scores: Tensor, thresholds: Tensor, magnitude: bool) -> Ragged:
    positions = ops.passing(scores, thresholds, magnitude)
    return Entries(scores.flatten().gather(0, positions), positions).ragged(scores, scores.shape[-1])


def threshold_product(x: Tensor, weight: Tensor, bias: Tensor | None, thresholds: Tensor) -> Ragged:
    return all_above(tiles(as_matrix(x), weight, bias), thresholds).ragged(x, len(weight))


def batch_topk_product(x: Tensor, weight: Tensor, bias: Tensor | None, k: int) -> Ragged:
    matrix = as_matrix(x)
    return largest(tiles(matrix, weight, bias), k * len(matrix)).ragged(x, len(weight))
