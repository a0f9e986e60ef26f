"""Picks the CPU kernel for a product with a signed matrix, from estimates in nanoseconds."""

from enum import Enum, auto
from functools import lru_cache

import torch

from ...runtime.bits import WORD_BITS, word_count
from ...runtime.extension import Kernels
from ..machine import machine_of

_CYCLE = 0.25
_DENSE_CALL = 20_000  # during which the other threads wait


class Kernel(Enum):
    FEW_SAMPLES = auto()
    MANY_SAMPLES = auto()
    DENSE = auto()


@lru_cache(maxsize=4096)
def choose(
    extension: Kernels,
    threads: int,
    dtype: torch.dtype,
    batch: int,
    inputs: int,
    outputs: int,
    transposed: bool,
) -> Kernel:
    """`inputs` and `outputs` are the product's, whichever way it reads the matrix."""
    lanes = extension.lanes()
    words, groups, vectors = word_count(inputs), -(-outputs // lanes), -(-batch // lanes)
    if transposed:
        tiles = -(-groups // WORD_BITS)
        few, codes = batch * tiles * (7.4 * inputs + 70), tiles * words * 400
    else:
        few, codes = batch * (groups * (4.5 * words + 0.55 * lanes) + 7 * words), groups * (12 * words + 25)
    lookups = groups * (inputs + 4) / WORD_BITS * (0.7 + 0.125 * lanes)
    many = codes + vectors * lanes * (lookups + 8.5 * words + 1.6 * groups)
    vector = inputs * machine_of(extension, dtype).dense * _CYCLE + 0.025 * lanes * dtype.itemsize
    dense = _DENSE_CALL * threads + 0.11 * inputs * outputs + batch * (groups * vector + 0.1 * inputs)
    costs = {Kernel.FEW_SAMPLES: few, Kernel.MANY_SAMPLES: many, Kernel.DENSE: dense}
    return min(costs, key=costs.__getitem__)
