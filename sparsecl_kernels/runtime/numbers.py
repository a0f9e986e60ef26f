"""Settings that are real numbers."""

from numbers import Real
from typing import Any, cast

import torch
from torch import Tensor


def check_real(name: str, value: Any) -> float:
    """Returns `value` as a float. Compiled code would take a NumPy number for a tensor."""
    if type(value) is float or isinstance(value, torch.SymFloat):
        return cast(float, value)
    if isinstance(value, Tensor) and value.requires_grad:
        raise TypeError(f"{name} must be a number, and gets no gradient; got a tensor that requires one")
    if isinstance(value, bool) or not (isinstance(value, Real) or getattr(value, "ndim", None) == 0):
        raise TypeError(f"{name} must be a number; got {value!r}")
    return float(value)
