"""Sparse activations whose rows differ in their number of winners."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..runtime.checks import check_floating, check_integer
from .winners import (
    Winners,
    bounded_indices,
    check_int64,
    check_rows,
    holds_values,
    indexed_rows,
    register_winners,
    spoiled,
)


@dataclass(init=False, repr=False, eq=False)  # FSDP looks for tensors in dataclasses, and not in pytrees
class RaggedWinners:
    """Sparse activations whose rows have different numbers of entries.

    `values` and the int64 `indices` are both `(n,)`, and list the rows one after another. The int64 `lengths`
    `(...)` give each row's number of entries, and add up to n. Together they stand for a dense tensor
    `(..., width)`. Values at an index that a row repeats add up. The tensors are not copied, so gradients
    flow through `values`. `winners[key]` selects whole rows, as indexing a tensor does.

    >>> values, indices, lengths = map(torch.tensor, ([5.0, 6, 7], [1, 0, 2], [1, 2]))
    >>> sk.RaggedWinners(values, indices, lengths, 3).to_dense()
    tensor([[0., 5., 0.],
            [6., 0., 7.]])
    """

    values: Tensor
    indices: Tensor
    lengths: Tensor
    width: int

    def __init__(self, values: Tensor, indices: Tensor, lengths: Tensor, width: int) -> None:
        check_floating("values", values)
        check_int64("indices", indices, values)
        check_int64("lengths", lengths, values)
        if values.dim() != 1 or values.shape != indices.shape:
            raise ValueError(
                f"values and indices must share one shape (n,); got {tuple(values.shape)} and "
                f"{tuple(indices.shape)}"
            )
        self.values, self.indices, self.lengths = values, indices, lengths
        self.width = check_integer("width", width, 0)

    @classmethod
    def from_dense(cls, dense: Tensor) -> "RaggedWinners":
        """The non-zeros of `dense`, `(..., width)`."""
        check_rows("dense", dense)
        flat = dense.flatten()
        positions = flat.new_empty(0, dtype=torch.int64) if flat.is_meta else flat.nonzero()[:, 0]
        return cls(flat.index_select(0, positions), *split_positions(positions, dense.shape), dense.shape[-1])

    @property
    def shape(self) -> torch.Size:
        """The shape of the dense tensor, `(..., width)`."""
        return torch.Size((*self.lengths.shape, self.width))

    def to_dense(self) -> Tensor:
        """The dense tensor `(..., width)`, which is zero wherever there is no winner."""
        indices, stray = bounded_indices(self.indices, self.width)
        positions = entry_rows(self.lengths, indices.shape[0]) * self.width + indices
        dense = self.values.new_zeros(self.lengths.numel() * self.width)
        return dense.scatter_add_(0, positions, spoiled(self.values, stray)).view(self.shape)

    def padded(self) -> Winners:
        """The same rows as `Winners` `(..., k)`. The longest sets k, and zeros at unit 0 pad the others."""
        lengths, rows = self.lengths.flatten(), entry_rows(self.lengths, self.indices.shape[0])
        k = int(lengths.max()) if rows.shape[0] else 0
        positions = rows * k + _places(lengths, rows)
        values, indices = (
            each.new_zeros(lengths.shape[0] * k).scatter_(0, positions, each).view(*self.lengths.shape, k)
            for each in (self.values, self.indices)
        )
        return Winners(values, indices, self.width)

    def counts(self) -> Tensor:
        """int64 `(width,)`: how often each unit wins with a value other than zero."""
        return Winners(self.values, self.indices, self.width).counts()

    def to(self, *args: Any, **kwargs: Any) -> "RaggedWinners":
        """The same winners, in the same shape, on another device or of another dtype, as in `Tensor.to`."""
        values = self.values.to(*args, **kwargs)
        return RaggedWinners(
            values, self.indices.to(values.device), self.lengths.to(values.device), self.width
        )

    def detach(self) -> "RaggedWinners":
        """Winners of the same shape and values, detached from the autograd graph."""
        return RaggedWinners(self.values.detach(), self.indices, self.lengths, self.width)

    def __getitem__(self, key: Any) -> "RaggedWinners":
        """Whole rows, chosen as a tensor of this shape would choose them."""
        _check_lengths(self.lengths, self.indices.shape[0])
        starts = self.lengths.flatten().cumsum(0).view_as(self.lengths) - self.lengths
        starts, lengths = (indexed_rows(each[..., None], key)[..., 0] for each in (starts, self.lengths))
        rows = torch.repeat_interleave(lengths.flatten())
        entries = starts.flatten()[rows] + _places(lengths.flatten(), rows)
        return RaggedWinners(self.values[entries], self.indices[entries], lengths, self.width)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        n, dtype, device = self.values.shape[0], self.values.dtype, self.values.device
        return f"RaggedWinners(shape={tuple(self.shape)}, n={n}, dtype={dtype}, device='{device}')"


def entry_rows(lengths: Tensor, count: int) -> Tensor:
    """The flat row of each of `count` entries. It is in range even where `lengths` cannot be checked."""
    _check_lengths(lengths, count)
    entries = torch.arange(count, device=lengths.device)
    return torch.searchsorted(lengths.flatten().cumsum(0), entries, right=True).clamp(max=lengths.numel() - 1)


def split_positions(positions: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The indices and lengths of the entries at the ascending flat `positions` in rows of this shape."""
    *leading, width = shape
    lengths = positions.new_empty(leading)
    firsts = torch.arange(lengths.numel() + 1, device=positions.device) * width
    return positions % max(width, 1), torch.searchsorted(positions, firsts).diff().view_as(lengths)


def _places(lengths: Tensor, rows: Tensor) -> Tensor:
    """Where each entry stands within its row."""
    return torch.arange(rows.shape[0], device=rows.device) - (lengths.cumsum(0) - lengths)[rows]


def _check_lengths(lengths: Tensor, count: int) -> None:
    if holds_values(lengths) and (lengths.sum() != count or not lengths.equal(lengths.clamp(0, count))):
        raise ValueError(f"lengths must be at least 0 and add up to the number of winners, {count}")


register_winners(RaggedWinners)
