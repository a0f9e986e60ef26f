"""Regrowth in plain PyTorch."""

import torch
from torch import Tensor

from ...formats.pattern import Pattern
from ...runtime.precision import widened
from ..products import dense_outer
from .shuffle import shuffled
from .strips import as_indices, largest_absent


def topk_gradient(x: Tensor, grad: Tensor, crow: Tensor, col: Tensor, k: int) -> Tensor:
    """`x` is `(batch, columns)` and `grad` is `(batch, rows)`."""
    x, pattern = widened(x), Pattern(crow, col, (grad.shape[1], x.shape[1]))
    return largest_absent(lambda rows: dense_outer(widened(grad[:, rows]), x).abs_(), pattern, k)


def random_absent(keys: Tensor, crow: Tensor, col: Tensor, columns: int, k: int) -> Tensor:
    """Absent entries are numbered in row-major order, and the shuffle draws `k` of those numbers."""
    pattern = Pattern(crow, col, (len(crow) - 1, columns))
    ranks = shuffled(keys, pattern.shape.numel() - pattern.nnz, k)
    absent_before = pattern.positions() - torch.arange(pattern.nnz, device=col.device)
    return as_indices(ranks + torch.searchsorted(absent_before, ranks, right=True), columns)
