"""Argument checks that several ops and layers share."""

import math
import operator
from collections.abc import Collection, Iterable
from numbers import Real
from typing import Any, cast

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor; got {type(value).__name__}")
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor; got {'nested' if value.is_nested else value.layout}")


def check_floating(name: str, value: Tensor) -> None:
    check_tensor(name, value)
    if value.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64; got {value.dtype}")


def check_device(name: str, value: Tensor, lead_name: str, lead: Tensor) -> None:
    if value.device != lead.device:
        raise ValueError(f"{name} must be on {lead.device}, as {lead_name} is; got {value.device}")


def moved(name: str, value: Tensor, device: torch.device | str) -> Tensor:
    if value.is_meta and torch.device(device).type != "meta":
        raise ValueError(f"{name} must have values, to go to {device}; got one on the meta device")
    return value.to(device=device)


def check_integer(name: str, value: Any, low: int, high: int | None = None) -> int:
    """Returns `value` as an int, which must lie in [low, high]."""
    if type(value) is not int and not isinstance(value, torch.SymInt):
        if (
            isinstance(value, bool)
            or not hasattr(value, "__index__")
            or math.prod(getattr(value, "shape", ())) != 1
        ):
            raise TypeError(f"{name} must be an integer; got {value!r}")
        value = operator.index(value)
    if value < low or (high is not None and value > high):
        allowed = f"at least {low}" if high is None else f"between {low} and {high}"
        raise ValueError(f"{name} must be {allowed}; got {value}")
    return value


def check_real(name: str, value: Any) -> float:
    """Returns `value` as a float. Compiled code would take a NumPy number for a tensor."""
    if type(value) is float or isinstance(value, torch.SymFloat):
        return cast(float, value)
    if isinstance(value, Tensor) and value.requires_grad:
        raise TypeError(f"{name} must be a number, and gets no gradient; got a tensor that requires one")
    if isinstance(value, bool) or not (isinstance(value, Real) or getattr(value, "ndim", None) == 0):
        raise TypeError(f"{name} must be a number; got {value!r}")
    return float(value)


def check_finite(name: str, value: Any) -> float:
    if not -math.inf < (value := check_real(name, value)) < math.inf:
        raise ValueError(f"{name} must be finite; got {value}")
    return value


def checked_positive(name: str, value: Any, or_zero: bool = False) -> float:
    value = check_real(name, value)
    if not (0 < value < math.inf or (or_zero and value == 0)):
        raise ValueError(f"{name} must be {'0 or ' * or_zero}positive and finite; got {value}")
    return value


def check_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}")


def checked_list(name: str, values: Any) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a sequence; got {values!r:.80}")
    return list(values)


def checked_numbers(name: str, values: Any) -> list[float]:
    return [check_finite(f"each of {name}", each) for each in checked_list(name, values)]


def check_module(name: str, value: object) -> None:
    if not isinstance(value, torch.nn.Module):
        raise TypeError(f"{name} must be a torch.nn.Module; got {type(value).__name__}")


def check_callable(name: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function; got {value!r:.80}")


def check_batch(name: str, value: Tensor) -> None:
    check_tensor(name, value)
    if value.dim() < 2:
        raise ValueError(f"{name} must be a batch, (samples, ...); got shape {tuple(value.shape)}")


def check_fraction(name: str, value: float) -> None:
    if not 0 <= check_real(name, value) <= 1:
        raise ValueError(f"{name} must be between 0 and 1; got {value}")
