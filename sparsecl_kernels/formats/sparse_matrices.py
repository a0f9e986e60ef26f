"""The entries of other libraries' sparse matrices."""

from typing import Any

import torch
from torch import Tensor

from .pattern import Pattern, checked_shape, from_positions

_BLOCKED = torch.sparse_bsr, torch.sparse_bsc


def entries_of(matrix: Any) -> tuple[Pattern, Tensor]:
    """The pattern of what a `torch.sparse` or SciPy matrix stores, and a copy of its values in that order.

    Repeated entries add up, and stored zeros stay. A blocked torch matrix keeps its blocks.
    """
    block = None
    if isinstance(matrix, Tensor) and matrix.layout is not torch.strided:
        _check_dimensions(matrix.shape, matrix.dense_dim())
        if matrix.is_meta:
            raise ValueError("matrix must have values; got one on the meta device")
        block = tuple(matrix.values().shape[-2:]) if matrix.layout in _BLOCKED else None
        listed = matrix.detach().to_sparse_coo().coalesce()
        (row, col), values = listed.indices(), listed.values()
    elif hasattr(matrix, "tocoo"):  # SciPy need not be installed
        _check_dimensions(matrix.shape, 0)
        listed = matrix.tocoo()
        row, col, values = (torch.tensor(each.copy()) for each in (listed.row, listed.col, listed.data))
    else:
        kind = "a dense tensor" if isinstance(matrix, Tensor) else type(matrix).__name__
        raise TypeError(f"matrix must be a torch.sparse tensor or a SciPy sparse matrix; got {kind}")

    rows, columns = checked_shape(matrix.shape)
    if ((row < 0) | (row >= rows) | (col < 0) | (col >= columns)).any():
        raise IndexError(f"matrix must have its entries inside its shape, {rows, columns}")
    positions, places = (row.long() * columns + col).unique(return_inverse=True)
    return from_positions(positions, (rows, columns), block), values.new_zeros(len(positions)).index_add_(
        0, places, values
    )


def _check_dimensions(shape: tuple[int, ...], dense_dimensions: int) -> None:
    if len(shape) != 2 or dense_dimensions:
        raise ValueError(
            f"matrix must have 2 dimensions, both sparse; got {tuple(shape)} with {dense_dimensions} dense"
        )
