"""The precision in which ops sum and rank: float32, or float64 for float64 input."""

from collections.abc import Callable

import torch
from torch import Tensor


def working_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype is torch.float64 else torch.float32


def widened(tensor: Tensor) -> Tensor:
    return in_dtype(tensor, working_dtype(tensor))


def in_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`to` takes most of a microsecond even when it has nothing to do."""
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def sparing(
    fn: Callable[[Tensor], Tensor],
    spared: Callable[[Tensor], bool] = lambda each: not each.is_floating_point(),
) -> Callable[[Tensor], Tensor]:
    """`fn` of `Module._apply`, which moves the `spared` tensors but never casts them.

    By default those are indices and bits, which `Module.type` would round to floats.
    """

    def apply(tensor: Tensor) -> Tensor:
        applied = fn(tensor)
        return tensor.to(applied.device) if applied.dtype is not tensor.dtype and spared(tensor) else applied

    return apply
