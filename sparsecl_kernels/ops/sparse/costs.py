"""Which CPU kernel serves a product.

Costs are rough cycles of one core. They depend on sizes and on the kind of CPU alone, never on a timing or on
what has been planned already, so that a call repeats bit for bit.
"""

from enum import Enum, auto
from functools import cache, lru_cache
from types import ModuleType

import torch

_PANEL_VECTORS = 4
_FEW_SAMPLES = 32  # beyond which the bitmap kernels' samples leave the cache
_TORCH_CALL = 60_000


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
    if f"avx512_{name}" in features:
        return 0.22 if dtype is torch.bfloat16 and "avx512_amd" in features else 0.55
    return 3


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
    """The cheapest kernel. A mask may be new at every step, so it is charged a share of planning its tiles."""
    lanes = extension.lanes
    weight_vectors = rows * -(-columns // lanes)
    sample_vectors = -(-batch // lanes)
    panels = -(-sample_vectors // _PANEL_VECTORS)
    products = 2 if product is Product.BOTH_GRADIENTS else 1

    per_entry = 0.9 * panels + 0.55 * sample_vectors
    if product is not Product.FORWARD:
        per_entry = products * (per_entry + 1.5)  # values are permuted, each way
    if masked:
        per_entry += 10
    expansion = 1.2 if lanes == 16 else 2
    dense = batch * _dense_cycles(extension, dtype)
    costs = {
        Kernel.TILED: nnz * per_entry + 4 * (rows + columns) * sample_vectors + masked * 4 * weight_vectors,
        Kernel.DENSE: products * (weight_vectors * (6 + dense) + _TORCH_CALL),
    }
    if batch <= _FEW_SAMPLES:
        costs[Kernel.BITMAP] = products * (
            weight_vectors * (expansion * -(-batch // 4) + 0.5 * batch) + 6 * rows * batch
        )
    if batch == 1 and product is Product.FORWARD and not masked:
        costs[Kernel.INDEXED] = nnz + 16 * rows
    return min(costs, key=costs.__getitem__)
