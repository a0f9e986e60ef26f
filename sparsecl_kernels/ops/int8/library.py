"""The weight as torch's dense int8 product takes it."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...runtime.plans import plan_for
from .reference import dense_integers

ALIGNMENT = 8  # of both sides, for cuBLAS


def _rebuild(values: Tensor, crow: Tensor | None, col: Tensor | None, columns: int) -> tuple[Tensor, Tensor]:
    dense = dense_integers(values, crow, col, columns)
    if columns * 128 * 255 >= 2**31 and dense.int().abs().sum(1).max() * 255 >= 2**31:
        raise ValueError("an int8 weight has a row whose sum could overflow 32 bits")
    padded = pad(dense, (0, -columns % ALIGNMENT, 0, -len(dense) % ALIGNMENT))  # always a copy
    return padded.contiguous(), dense.sum(1, dtype=torch.int32)


def _copy(values: Tensor, columns: int) -> tuple[Tensor, Tensor]:
    return _rebuild(values, None, None, columns)


def library_weight(
    values: Tensor, crow: Tensor | None, col: Tensor | None, columns: int
) -> tuple[Tensor, Tensor]:
    """The dense integers, padded with zeros, and the sum of each row. They last as long as `values`."""
    if crow is None or col is None:
        return plan_for((values,), _copy, columns)
    return plan_for((values, crow, col), _rebuild, columns)
