"""The precision in which ops sum and rank: float32, or float64 for float64 input."""

import torch
from torch import Tensor


def working_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype is torch.float64 else torch.float32


def widened(tensor: Tensor) -> Tensor:
    return in_dtype(tensor, working_dtype(tensor))


def in_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`to` takes most of a microsecond even when it has nothing to do."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)
