"""The kind of CPU, as the choice of a route sees it."""

from functools import cache
from typing import NamedTuple

import torch

from ..runtime.extension import Kernels


class Machine(NamedTuple):
    """A kind of CPU, for one dtype.

    An arithmetic is "float32", "dot products" of half-precision pairs, or "converted" to float32 first.
    """

    lanes: int
    itemsize: int
    kernel_arithmetic: str  # of our kernels
    library_arithmetic: str  # of torch's dense products
    amx: bool
    slow_mkl: bool


@cache
def machine_of(extension: Kernels, dtype: torch.dtype) -> Machine:
    features, lanes = extension.matrix_features(), extension.lanes()
    amd = "avx512_amd" in features
    if dtype is torch.float32:
        return Machine(lanes, 4, "float32", "float32", False, amd)
    name = "bf16" if dtype is torch.bfloat16 else "fp16"
    amx, native = f"amx_{name}" in features, f"avx512_{name}" in features
    ours = "dot products" if amd and native and dtype is torch.bfloat16 else "converted"
    return Machine(lanes, 2, ours, "dot products" if amx or native else "converted", amx, False)
