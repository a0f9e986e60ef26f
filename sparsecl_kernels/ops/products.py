"""What the matrix products share: autocast, argument checks and flattening."""

import math
from typing import Any

import torch
from torch import Tensor

from ..runtime.checks import FLOAT_DTYPES, check_device, check_floating
from ..runtime.torch_compat import may_autocast


def operands(x: Tensor, weight: Tensor, bias: Tensor | None, name: str = "weight") -> tuple[Any, Any, Any]:
    """A product's input, weight and bias, cast as autocast asks and checked to agree in dtype and device.

    `name` is what the caller calls the weight.
    """
    check_floating("x", x)
    if may_autocast():
        check_floating(name, weight)
        if bias is not None:
            check_floating("bias", bias)
        x, weight, bias = autocast(x, weight, bias)
    _check_like_input(name, weight, x)
    if bias is not None:
        _check_like_input("bias", bias, x)
    return x, weight, bias


def autocast(lead: Tensor, *others: Tensor | None) -> tuple[Any, ...]:
    """The tensors in autocast's dtype for the first one's device. Like torch, it spares float64."""
    device_type = lead.device.type
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return lead, *others
    dtype = torch.get_autocast_dtype(device_type)
    return tuple(
        each.to(dtype) if each is not None and each.dtype in FLOAT_DTYPES[:3] else each
        for each in (lead, *others)
    )


def _check_like_input(name: str, value: Tensor, x: Tensor) -> None:
    alike = isinstance(value, Tensor) and value.dtype is x.dtype and value.device == x.device
    if alike and value.layout is torch.strided and not value.is_nested:
        return
    check_floating(name, value)
    if value.dtype is not x.dtype:
        raise TypeError(f"{name} must have x's dtype, {x.dtype}, outside autocast; got {value.dtype}")
    check_device(name, value, "x", x)


def check_linear_shapes(x: Tensor, bias: Tensor | None, rows: int, columns: int) -> None:
    """For a `(rows, columns)` weight."""
    if not x.dim() or x.shape[-1] != columns:
        raise ValueError(f"x must have shape (..., {columns}); got {tuple(x.shape)}")
    if bias is not None and bias.shape != (rows,):
        raise ValueError(f"bias must have shape ({rows},); got {tuple(bias.shape)}")


def as_matrix(x: Tensor) -> Tensor:
    """`(..., width)` as `(batch, width)`, even when it is empty."""
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def new_output(x: Tensor, width: int) -> Tensor:
    """Uninitialised, with the leading dimensions of `x`."""
    *leading, _ = x.shape
    return x.new_empty(*leading, width)  # sooner than from a slice of the shape, or from one tuple


def bias_gradient(grad: Tensor) -> Tensor:
    return as_matrix(grad).sum(0)


def dense_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, out: Tensor | None = None
) -> Tensor:
    """`x @ weight.T + bias`, or `x @ weight + bias` when transposed, out of autocast's reach."""
    right = weight if transposed else weight.T
    out = new_output(x, right.shape[1]) if out is None else out
    if bias is None:
        torch.mm(as_matrix(x), right, out=as_matrix(out))
    else:
        torch.addmm(bias, as_matrix(x), right, out=as_matrix(out))
    return out


def dense_outer(a: Tensor, b: Tensor) -> Tensor:
    """`a.T @ b` over all leading dimensions, out of autocast's reach."""
    return torch.mm(as_matrix(a).T, as_matrix(b), out=a.new_empty(a.shape[-1], b.shape[-1]))


def without_terms(out: Tensor, bias: Tensor | None) -> Tensor:
    """Fills the output of a product whose sums are all empty."""
    return out.zero_() if bias is None else out.copy_(bias)
