"""Reading winners' indices safely, by row or by unit."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....runtime.gpu.primitives import Pointer, Scalar, Tile, load_float


@triton.jit
def load_units(indices: Pointer, inside: Tile, units: Scalar) -> tuple[Tile, Tile]:
    """The indices, in range, and what to add to their terms: 0, or NaN for one that was not."""
    index = tl.load(indices, inside, 0)
    unit = tl.minimum(tl.maximum(index, 0), units - 1)
    return unit, tl.where(unit == index, 0.0, float("nan"))


def buckets(indices: Tensor, units: int) -> tuple[Tensor, Tensor]:
    """Where each unit's winners start in a list of their flat positions, in order, and that list."""
    ordered, order = indices.flatten().clamp(0, units - 1).int().sort(stable=True)
    return torch.searchsorted(
        ordered, torch.arange(units + 1, dtype=torch.int32, device=indices.device)
    ), order


@triton.jit
def load_bucketed(
    values: Pointer, indices: Pointer, order: Pointer, inside: Tile, units: Scalar
) -> tuple[Tile, Tile]:
    """The flat positions of some of a bucket's winners, and their values."""
    winner = tl.load(order, inside, 0)
    return winner, load_float(values + winner, inside) + load_units(indices + winner, inside, units)[1]
