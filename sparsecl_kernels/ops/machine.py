"""The kind of CPU, as every cost model sees it. Costs are rough cycles of one core."""

from functools import cache
from typing import NamedTuple

import torch

from ..runtime.extension import Kernels


class Machine(NamedTuple):
    """A kind of CPU, for one dtype."""

    lanes: int
    dense: float  # what a well-served dense product spends on a vector of multiply-adds
    expansion: float  # rebuilding a vector of weights in a register
    pairs: bool  # whether a multiply-add takes two entries
    slow_mkl: bool


@cache
def machine_of(extension: Kernels, dtype: torch.dtype) -> Machine:
    features, name = extension.matrix_features(), "bf16" if dtype is torch.bfloat16 else "fp16"
    amd, full = "avx512_amd" in features, dtype is torch.float32
    pairs = amd and dtype is torch.bfloat16 and "avx512_bf16" in features
    if full:
        dense = 0.6
    elif f"amx_{name}" in features:
        dense = 0.08
    elif f"avx512_{name}" in features:
        dense = 0.3 if pairs else 0.6
    else:
        dense = 3
    return Machine(extension.lanes(), dense, 1.4 if amd else 2, pairs, amd and full)
