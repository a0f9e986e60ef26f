"""The costs that every family's choice of route starts from, in microseconds."""

import torch

from .cards import Card
from .launch import dot_precision

LAUNCH = 3.0


def precision_of(dtype: torch.dtype) -> str:
    return "half" if dtype.itemsize == 2 else dot_precision(dtype)


def size_of(precision: str) -> int:
    return 2 if precision == "half" else 4


def dense_microseconds(card: Card, batch: int, inputs: int, outputs: int, precision: str) -> float:
    """cuBLAS's."""
    moved = (inputs * outputs + batch * (inputs + outputs)) * size_of(precision)
    return LAUNCH + max(moved / card.memory_bytes, batch * inputs * outputs / card.multiply_adds[precision])
