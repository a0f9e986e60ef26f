"""Which CPU kernel serves a product.

Costs are rough cycles of one core. They depend on sizes and on the kind of CPU alone, never on a timing or on
what has been planned already, so that a call repeats bit for bit. Kernels cross where they cost the same, so
an estimate that is a little off on some CPU loses little.
"""

from enum import Enum, IntEnum, auto
from functools import lru_cache
from math import ceil

import torch

from ...runtime.extension import Kernels
from ..machine import Machine, machine_of

_PANEL_VECTORS = 4
_FEW_SAMPLES = 48  # beyond which the bitmap kernels' samples leave the cache
_CACHED_GRANULES = 10_000  # floats
_CACHED_VALUES = 1_000_000
_PLANNING = 18  # an entry: about a third of what a training step spends on a new mask
_PLAN_CALL = 5_000  # finding a plan


class Kernel(Enum):
    INDEXED = auto()  # a few samples, gathered through the pattern's own indices
    BITMAP = auto()  # a few samples, against dense rows that are rebuilt in registers
    TILED = auto()  # samples as the SIMD axis
    DENSE = auto()  # torch's product, on dense strips that are rebuilt in cache


class Product(IntEnum):  # which is hashed sooner than a plain Enum
    FORWARD = auto()
    TRANSPOSED = auto()
    SAMPLED = auto()
    BOTH_GRADIENTS = auto()


# Looking a member up on its class takes longer than some kernels do.
INDEXED, BITMAP, TILED, DENSE = Kernel
FORWARD, TRANSPOSED, SAMPLED, BOTH_GRADIENTS = Product


@lru_cache(maxsize=4096)
def choose(
    extension: Kernels,
    product: Product,
    dtype: torch.dtype,
    batch: int,
    rows: int,
    columns: int,
    nnz: int,
    masked: bool = False,
) -> Kernel:
    machine, sizes = machine_of(extension, dtype), (batch, rows, columns, nnz)
    costs = entrywise_costs(machine, product, *sizes, masked)
    costs[DENSE] = _dense_cost(machine, product, dtype, *sizes)
    if batch <= _FEW_SAMPLES:
        costs[BITMAP] = _bitmap_cost(machine, product, *sizes, masked)
    return min(costs, key=costs.__getitem__)


def gathering_cost(machine: Machine, rows: int, columns: int) -> float:
    """Of finding a mask's indices, and reading its kept weights."""
    return 30_000 + 5 * rows * columns / machine.lanes


def entrywise_costs(
    machine: Machine, product: Product, batch: int, rows: int, columns: int, nnz: int, masked: bool
) -> dict[Kernel, float]:
    """Of the kernels that visit only the entries. A mask may be new at each step, so pays for planning."""
    share = 1 if product in (FORWARD, BOTH_GRADIENTS) else 0.55
    gathering = masked * gathering_cost(machine, rows, columns)
    tiled = _tiled_cost(machine, product is FORWARD, batch, rows, columns, nnz)
    costs = {TILED: share * tiled + _PLAN_CALL + gathering + masked * _PLANNING * nnz}
    if batch <= machine.lanes:
        costs[INDEXED] = (
            share * _indexed_cost(machine, product is FORWARD, batch, rows, columns, nnz) + gathering
        )
    return costs


def _tiled_cost(machine: Machine, forward: bool, batch: int, rows: int, columns: int, nnz: int) -> float:
    vectors = ceil(batch / machine.lanes)
    panels = ceil(vectors / _PANEL_VECTORS)
    if forward:
        arithmetic, packing = (0.3, 6) if machine.pairs else (0.67, 9)
        moved = (7 * rows + packing * columns + 400) * vectors + 12 * rows * panels
        return nnz * (panels + arithmetic * vectors) + moved
    permutation = 4.5 if nnz < _CACHED_VALUES else 8  # the transpose takes values in another order
    moved = (8 * rows + 12 * columns + 800) * vectors + 30 * min(columns, nnz) * panels
    return nnz * (permutation + 3 * panels + 1.1 * vectors) + moved


def _indexed_cost(machine: Machine, forward: bool, batch: int, rows: int, columns: int, nnz: int) -> float:
    granule = 1 << (batch - 1).bit_length()
    filled, spilled = granule / machine.lanes, 0.5 * (columns * granule > _CACHED_GRANULES)
    if forward:
        return nnz * (0.8 + (0.8 + spilled) * filled) + 16 * rows + (5 * rows + 9 * columns) * filled
    return nnz * (2.6 + (1.6 + spilled) * filled) + 39 * rows + (11 * rows + 31 * columns) * filled


def _bitmap_cost(
    machine: Machine, product: Product, batch: int, rows: int, columns: int, nnz: int, masked: bool
) -> float:
    passes, across = ceil(batch / (6 if machine.lanes == 16 else 4)), ceil(columns / machine.lanes)
    if product is not FORWARD:
        each = rows * (across * (machine.expansion + 1 + 0.75 * batch) + 8) + 22 * across * batch
        return 2 * each + 25_000 if product is BOTH_GRADIENTS else each + _PLAN_CALL
    per_vector = machine.expansion * passes + (0.45 if batch <= 16 else 0.55) * batch
    if machine.pairs:
        per_vector = 1.2 * passes + 0.13 * batch
    elif batch == 1 and machine.lanes == 16 and not masked and nnz < rows * columns / 6:
        per_vector *= 0.55  # the sample is looked up in registers
    return rows * (across * per_vector + 5 * batch + 4) + 20 * across * batch + _PLAN_CALL


def _dense_cost(
    machine: Machine, product: Product, dtype: torch.dtype, batch: int, rows: int, columns: int, nnz: int
) -> float:
    """Reading the weight, and the samples, weighs as much as the arithmetic unless all sides are long."""
    arithmetic, edge = (1.4, 24) if machine.slow_mkl else (machine.dense, 4)
    reading, call = (8, 40_000) if dtype is torch.float32 else (4.5, 190_000)
    if nnz < rows * columns:
        reading *= 2.5  # it is written first, and often by another core
    weights = rows * columns * (reading + batch * arithmetic)
    each = (weights + batch * (4 * rows + edge * columns)) / machine.lanes + 12 * rows + call
    return 2 * each if product is BOTH_GRADIENTS else each
