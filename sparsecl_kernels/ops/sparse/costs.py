"""Which CPU kernel serves a product.

Costs are rough cycles of one core. They depend on sizes and on the kind of CPU alone, never on a timing or on
what has been planned already, so that a call repeats bit for bit.
"""

from enum import Enum, auto
from functools import cache, lru_cache
from math import ceil
from types import ModuleType

import torch

_PANEL_VECTORS = 4
_FEW_SAMPLES = 32  # beyond which the bitmap kernels' samples leave the cache
_PERMUTATION = 1.5  # an entry: gradients take the values in another order
_PLANNING = 10  # an entry: a third of what a training step spends on a new mask
_TRANSPOSITION = 4  # a vector of samples, into or out of a panel
_CACHED_PANEL = 4096  # features; a longer panel costs three times as much to fill and read
_STRIP = 7  # a vector of weights, written densely and read back
_ROW = 25  # starting a row of a strip
_TORCH_CALL = 150_000


class Kernel(Enum):
    INDEXED = auto()  # one sample, gathered through the pattern's own indices
    BITMAP = auto()  # a few samples, against dense rows that are rebuilt in registers
    TILED = auto()  # samples as the SIMD axis
    DENSE = auto()  # torch's product, on dense strips that are rebuilt in cache


class Product(Enum):
    FORWARD = auto()
    TRANSPOSED = auto()
    SAMPLED = auto()
    BOTH_GRADIENTS = auto()


@cache
def _dense_cycles(extension: ModuleType, dtype: torch.dtype) -> float:
    """What torch's product spends on one vector of multiply-adds."""
    features = extension.matrix_features()
    if dtype is torch.float32:
        return 0.9 if "avx512_amd" in features else 0.55  # there, MKL leaves AVX-512 unused
    name = "bf16" if dtype is torch.bfloat16 else "fp16"
    if f"amx_{name}" in features:
        return 0.07
    if _pairs_quickly(extension, dtype):
        return 0.22
    return 0.55 if f"avx512_{name}" in features else 3


@cache
def _pairs_quickly(extension: ModuleType, dtype: torch.dtype) -> bool:
    """Whether a multiply-add on two bfloat16 entries at once takes no longer than one in float32."""
    return dtype is torch.bfloat16 and {"avx512_bf16", "avx512_amd"} <= extension.matrix_features()


@lru_cache(maxsize=4096)
def choose(
    extension: ModuleType,
    product: Product,
    dtype: torch.dtype,
    batch: int,
    rows: int,
    columns: int,
    nnz: int,
    masked: bool = False,
) -> Kernel:
    """The cheapest kernel. A mask may be new at every step, so it pays a share of planning its tiles."""
    lanes, forward = extension.lanes, product is Product.FORWARD
    weight_vectors = rows * ceil(columns / lanes)
    sample_vectors = ceil(batch / lanes)
    products = 2 if product is Product.BOTH_GRADIENTS else 1

    per_entry = 0.8 * ceil(sample_vectors / _PANEL_VECTORS) + 0.55 * sample_vectors
    if product in (Product.FORWARD, Product.TRANSPOSED) and _pairs_quickly(extension, dtype):
        per_entry = max(1.1, 0.56 * per_entry)
    if not forward:
        per_entry = products * (per_entry + _PERMUTATION)
    spilled = max(0, (columns if forward else rows) - _CACHED_PANEL)
    tiled = nnz * per_entry + _TRANSPOSITION * (rows + columns + 2 * spilled) * sample_vectors
    dense = weight_vectors * (_STRIP + batch * _dense_cycles(extension, dtype)) + _ROW * rows + _TORCH_CALL
    costs = {
        Kernel.TILED: tiled + (_PLANNING * nnz + _STRIP * weight_vectors if masked else 0),
        Kernel.DENSE: products * dense,
    }
    if batch <= _FEW_SAMPLES:
        expansion = 1.1 if lanes == 16 else 1.8  # only AVX-512 has an instruction for it
        per_vector = expansion * ceil(batch / 4) + 0.45 * batch if forward else 2 * expansion + 0.8 * batch
        costs[Kernel.BITMAP] = products * (weight_vectors * per_vector + 6 * (rows + columns / 4) * batch)
    if batch == 1 and forward and not masked:
        costs[Kernel.INDEXED] = 0.9 * nnz + 30 * rows
    return min(costs, key=costs.__getitem__)
