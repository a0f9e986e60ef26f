"""Whether the C++ kernels or torch's dense convolution serve a call.

Costs are rough cycles of one core. They depend on sizes and the kind of CPU alone, so that calls repeat bit
for bit.
"""

from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from ...runtime.extension import kernels
from .geometry import Geometry, memory_format

_MOST_TAPS = 1024  # a plan's offsets have 16 bits
_FEWEST_INTERLEAVED = 8  # channels of a group that are worth transposing inside the kernels
_DENSEST_DEPTHWISE = 0.4
_LARGE_IMAGE = 2048  # pixels
_TORCH_CALL = 100_000


def read_format(images: Tensor, geometry: Geometry) -> torch.memory_format:
    """The format in which the C++ kernels are handed these images."""
    few = images.shape[1] < _FEWEST_INTERLEAVED * geometry.groups
    return torch.contiguous_format if few else memory_format(images)


def is_depthwise(x: Tensor, rows: int, geometry: Geometry) -> bool:
    """Of the kind whose forward pass has a kernel of its own."""
    return rows == geometry.groups == x.shape[1] > 1 and geometry.stride[1] <= 2


@cache
def _dense_cycles(extension: ModuleType, dtype: torch.dtype) -> float:
    """What torch's convolution spends on one vector of multiply-adds."""
    if dtype is torch.float32:
        return 0.55
    name, features = "bf16" if dtype is torch.bfloat16 else "fp16", extension.matrix_features()
    if f"amx_{name}" in features:
        return 0.1
    if f"avx512_{name}" in features:
        return 0.28 if dtype is torch.bfloat16 else 0.55
    return 3


def sparse_pays(
    x: Tensor, rows: int, entries: int, geometry: Geometry, backward: bool, masked: bool = False
) -> bool:
    """A mask may be new at every step, so it is charged for planning."""
    (height, width), (stride, _), _, _, groups = geometry
    if height * width > _MOST_TAPS or entries >= 2**31:
        return False
    extension, (batch, channels, _, _) = kernels(), x.shape
    weights = rows * (channels // groups) * height * width
    vectors = batch * geometry.output_size(x, 0) * geometry.output_size(x, 1) / extension.lanes
    if is_depthwise(x, rows, geometry):
        is_small, is_sparse = vectors * weights < _TORCH_CALL, entries <= _DENSEST_DEPTHWISE * weights
        if not backward:
            return is_small or is_sparse
        # torch's gradients are quick for channels-last images, and for small ones under a small kernel.
        torch_is_slow = height * width > 9 or vectors * extension.lanes > batch * _LARGE_IMAGE
        return x.is_contiguous() and (is_small or (is_sparse and torch_is_slow))

    # A tile reads its input once for each column of the kernel, and a little above and below itself.
    moved = channels * width * min(height, stride + (height - 1) / 7) + rows
    if channels < _FEWEST_INTERLEAVED * groups and not x.is_contiguous():
        moved += 5 * channels
    sparse = entries * (3 + vectors * (1.5 if backward else 0.9) + 20 * masked) + 3 * moved * vectors
    dense = vectors * (weights * _dense_cycles(extension, x.dtype) + 1.5 * (channels + rows))
    return sparse < dense + 2 * weights + _TORCH_CALL
