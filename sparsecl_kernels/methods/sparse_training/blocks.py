"""What a sparse layer drops and grows: single weights, or whole blocks of them."""

import torch
from torch import Tensor

from ...formats.pattern import Pattern, from_positions


class Weights:
    """A layer's weights, each on its own. `pattern` has an entry for each thing that can move."""

    def __init__(self, pattern: Pattern) -> None:
        self.pattern = pattern

    def magnitudes(self, values: Tensor) -> Tensor:
        """One for each entry of `pattern`, from the layer's values."""
        return values.abs()

    def dense_magnitudes(self, matrix: Tensor) -> Tensor:
        """A matrix of `pattern`'s shape, from one of the layer's."""
        return matrix.abs()

    def of_the_layer(self, keep: Tensor, grow: Tensor) -> tuple[Tensor, Tensor]:
        """The layer's arguments for `rewire_`, from those for `pattern`."""
        return keep, grow


class Blocks(Weights):
    """A block's magnitude is the sum of its weights'. Those cut off at an edge stay, so no count changes."""

    def __init__(self, pattern: Pattern, height: int, width: int) -> None:
        self.height, self.width = height, width
        down, across = pattern.shape[0] // height, pattern.shape[1] // width
        row, column = pattern.indices()
        self._whole = (row < down * height) & (column < across * width)
        blocks, self._owners = (row // height * across + column // width)[self._whole].unique(
            return_inverse=True
        )
        super().__init__(from_positions(blocks, (down, across)))

    def magnitudes(self, values: Tensor) -> Tensor:
        sums = values.new_zeros(self.pattern.nnz, dtype=torch.float32)
        return sums.index_add_(0, self._owners, values[self._whole].abs().float())

    def dense_magnitudes(self, matrix: Tensor) -> Tensor:
        down, across = self.pattern.shape
        whole = matrix[: down * self.height, : across * self.width].abs()
        return whole.reshape(down, self.height, across, self.width).sum((1, 3))

    def of_the_layer(self, keep: Tensor, grow: Tensor) -> tuple[Tensor, Tensor]:
        within = grow.new_ones(self.height, self.width).nonzero().T
        corners = grow * grow.new_tensor([[self.height], [self.width]])
        kept = (~self._whole).masked_scatter_(self._whole, keep[self._owners])
        return kept, (corners[:, :, None] + within[:, None]).flatten(1)


def movable(pattern: Pattern) -> Weights:
    return Weights(pattern) if pattern.block is None else Blocks(pattern, *pattern.block)
