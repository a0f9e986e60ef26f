"""What an H100 gets through in a microsecond, for choosing among a product's routes."""

import torch

from .launch import dot_precision

MULTIPROCESSORS = 132
LAUNCH = 3.0  # microseconds
MEMORY_BYTES = 2.8e6
CACHE_BYTES = 6e6
MULTIPLY_ADDS = {"half": 3.8e8, "tf32": 1.8e8, "ieee": 2.5e7}


def precision_of(dtype: torch.dtype) -> str:
    return "half" if dtype.itemsize == 2 else dot_precision(dtype)


def size_of(precision: str) -> int:
    return 2 if precision == "half" else 4


def dense_microseconds(batch: int, inputs: int, outputs: int, precision: str) -> float:
    """cuBLAS's."""
    moved = (inputs * outputs + batch * (inputs + outputs)) * size_of(precision)
    return LAUNCH + max(moved / MEMORY_BYTES, batch * inputs * outputs / MULTIPLY_ADDS[precision])
