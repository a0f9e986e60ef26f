"""Gradients that hold only the weight rows that a batch has read."""

import torch
from torch import Tensor


def distinct_rows(indices: Tensor, units: int) -> tuple[Tensor, Tensor]:
    """The `rows` that `indices` name, ascending, and `slots` such that `rows[slots]` is `indices`.

    Where learning their number would synchronise, rows that no slot names pad them to the most there can be.
    """
    if indices.is_cpu and type(indices) is Tensor:
        return indices.unique(return_inverse=True)
    ordered, order = indices.flatten().clamp(0, units - 1).sort()
    ranks = (ordered != ordered.roll(1)).long()
    ranks = ranks.cumsum(0) - ranks[:1]
    rows = ordered[-1:].repeat(torch.sym_min(units, ordered.shape[0])).scatter(0, ranks, ordered)
    slots = torch.empty_like(ranks).scatter(0, order, ranks).view(indices.shape)
    return rows, slots


def row_sparse(rows: Tensor, values: Tensor, units: int) -> Tensor:
    """A sparse `(units, features)` tensor with `values` in `rows`, like a sparse embedding's gradient."""
    return torch.sparse_coo_tensor(rows[None], values, (units, values.shape[1]), check_invariants=False)
