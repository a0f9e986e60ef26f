"""Which of torch's libraries makes a dense product."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from ...runtime.backend import chosen_backend
from ...runtime.extension import kernels
from ...runtime.torch_compat import has_onednn_linear, may_autocast, onednn_linear
from ..machine import machine_of
from ..products import as_matrix, check_linear_shapes, dense_outer, dense_product

SMALLEST_ONEDNN_PRODUCT = 1 << 22  # multiply-adds


def library_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear`. In float32, torch takes MKL, which has half of oneDNN's speed on AMD's CPUs."""
    if _suits_onednn(x, x.numel() // max(weight.shape[1], 1), *weight.shape):
        check_linear_shapes(x, bias, *weight.shape)  # oneDNN's op checks nothing, and crashes
        return _on_onednn(x, weight, bias)
    if x.is_cpu and not may_autocast():
        return linear(x, weight, bias)
    return dense_product(x, weight, bias, False)


def library_product(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    """`dense_product`, likewise."""
    if not _suits_onednn(x, x.numel() // max(x.shape[-1], 1), *weight.shape):
        return dense_product(x, weight, bias, transposed)
    out = _on_onednn(as_matrix(x), weight.T if transposed else weight, bias)
    # A view could not be written to in place once autograd has returned it.
    return out if x.dim() == 2 else out.resize_(*x.shape[:-1], out.shape[1])


def library_outer(a: Tensor, b: Tensor) -> Tensor:
    """`dense_outer`, likewise."""
    a, b = as_matrix(a), as_matrix(b)
    return _on_onednn(a.T, b.T, None) if _suits_onednn(a, a.shape[1], *b.shape) else dense_outer(a, b)


def _suits_onednn(x: Tensor, samples: int, inputs: int, outputs: int) -> bool:
    large = samples > 1 and samples * inputs * outputs >= SMALLEST_ONEDNN_PRODUCT
    if not (large and x.is_cpu and x.dtype is torch.float32 and has_onednn()):
        return False
    return chosen_backend() != "reference" and machine_of(kernels(), x.dtype).slow_mkl


def _on_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """oneDNN reads a transposed weight in place, but is very slow on other strides."""
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    return onednn_linear(row_major(x), weight, None if bias is None else bias.contiguous())


def row_major(x: Tensor) -> Tensor:
    """`x.contiguous()` on the CPU, which torch is slow at for a transposed matrix."""
    if x.is_contiguous() or x.dim() != 2 or not x.T.is_contiguous():
        return x.contiguous()
    out = x.new_empty(x.shape)
    kernels().transpose_matrix(x.T, x.shape[1], len(x), out)
    return out


def has_onednn() -> bool:
    return torch.backends.mkl.is_available() and has_onednn_linear() and bool(torch.backends.mkldnn.enabled)


def bfloat16_is_fast() -> bool:
    features = set(kernels().matrix_features())
    return has_onednn() and ("amx_bf16" in features or {"avx512_bf16", "avx512_amd"} <= features)
