"""Which of torch's libraries makes a dense product."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from ...runtime.backend import chosen_backend
from ...runtime.extension import kernels
from ...runtime.torch_compat import has_onednn_linear, may_autocast, onednn_linear
from ..machine import machine_of
from ..products import check_linear_shapes, dense_product

SMALLEST_ONEDNN_PRODUCT = 1 << 24  # multiply-adds


def library_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear`. In float32, torch takes MKL, which has half of oneDNN's speed on AMD's CPUs."""
    if x.numel() * weight.shape[0] >= SMALLEST_ONEDNN_PRODUCT and _suits_onednn(x, weight):
        check_linear_shapes(x, bias, *weight.shape)  # oneDNN's op checks nothing, and crashes
        bias = None if bias is None else bias.contiguous()
        return onednn_linear(x.contiguous(), weight, bias)
    if x.is_cpu and not may_autocast():
        return linear(x, weight, bias)
    return dense_product(x, weight, bias, False)


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    if not (x.is_cpu and x.dtype is torch.float32 and x.numel() >= 16 * weight.shape[1] and has_onednn()):
        return False
    return chosen_backend() != "reference" and machine_of(kernels(), x.dtype).slow_mkl


def has_onednn() -> bool:
    return torch.backends.mkl.is_available() and has_onednn_linear() and bool(torch.backends.mkldnn.enabled)


def bfloat16_is_fast() -> bool:
    features = set(kernels().matrix_features())
    return has_onednn() and ("amx_bf16" in features or {"avx512_bf16", "avx512_amd"} <= features)
