"""Dense products, on the blocked kernel where torch's libraries are slow, and otherwise on those."""

from functools import cache

import torch
from torch import Tensor

from ...runtime.backend import backend_module, chosen_backend
from ...runtime.extension import Kernels, kernels
from ..machine import machine_of
from .blocked import blocked_outer, blocked_product
from .libraries import SMALLEST_ONEDNN_PRODUCT, library_linear, library_outer, library_product

LARGEST_BLOCKED_PRODUCT = 1 << 27  # multiply-adds, which repay oneDNN's cost of starting
_SMALLEST_CONVERTED = 1 << 16


def quickest_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear`. A matrix that lies column by column is read in place."""
    if not _suits_blocked(x, x.shape[-1], weight.shape[0], weight.is_contiguous()):
        return library_linear(x, weight, bias)
    if weight.is_contiguous():
        return blocked_product(x, weight, bias, False)
    if bias is None and x.dim() == 2 and not x.is_contiguous():
        return blocked_outer(x.T, weight.T)
    return blocked_product(x, weight.T, bias, True)


def quickest_product(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    """`dense_product`."""
    if not _suits_blocked(x, x.shape[-1], weight.shape[transposed], weight.is_contiguous() != transposed):
        return library_product(x, weight, bias, transposed)
    if weight.is_contiguous():
        return blocked_product(x, weight, bias, transposed)
    return blocked_product(x, weight.T, bias, not transposed)


def quickest_outer(a: Tensor, b: Tensor) -> Tensor:
    """`dense_outer`."""
    return (blocked_outer if _suits_blocked(a, a.shape[-1], b.shape[-1], False) else library_outer)(a, b)


def worth_an_op(dtype: torch.dtype) -> float:
    """The multiply-adds from which these products repay recording their gradients in Python."""
    if dtype is torch.float32:
        return SMALLEST_ONEDNN_PRODUCT
    is_half = dtype in (torch.bfloat16, torch.float16) and chosen_backend() != "reference"
    return (
        _SMALLEST_CONVERTED
        if is_half and _blocked_range(kernels(), dtype, False)[1] == torch.inf
        else torch.inf
    )


def _suits_blocked(x: Tensor, inputs: int, outputs: int, along_rows: bool) -> bool:
    """`along_rows` if each output's terms lie side by side in the weight."""
    if not x.is_cpu or backend_module(x) != "cpu":
        return False
    size, (fewest_samples, largest) = x.numel(), _blocked_range(kernels(), x.dtype, along_rows)
    return 0 < size * outputs < largest and size >= fewest_samples * inputs


@cache
def _blocked_range(extension: Kernels, dtype: torch.dtype, along_rows: bool) -> tuple[int, float]:
    """The fewest samples, and the most multiply-adds."""
    machine = machine_of(extension, dtype)
    if machine.library_arithmetic == "converted" and torch.backends.mkl.is_available():
        # On x86, torch then converts an element at a time, except in its product of a matrix and a vector.
        return 1 + along_rows, torch.inf
    if machine.kernel_arithmetic == "dot products":
        return 1, LARGEST_BLOCKED_PRODUCT
    return 2, LARGEST_BLOCKED_PRODUCT * machine.slow_mkl
