"""Picks a product's kernel by estimating each one's microseconds. The constants were fitted on an H100."""

from functools import lru_cache
from typing import NamedTuple

from ....runtime.gpu.launch import ceil_div, tile_for
from . import row_dots, row_groups
from .blocks import SMALLEST_SIDE
from .row_tiles import tile_shape
from .sampled import SAMPLES

_LAUNCH = 3.0
_MEMORY_BYTES = 2.8e6  # a microsecond
_CACHE_BYTES = 6e6
_MULTIPLY_ADDS = {"half": 3.8e8, "tf32": 1.8e8, "ieee": 2.5e7}
_LARGEST_SCRATCH = 1 << 28  # elements; past it, a dense copy must be in proportion to the non-zeros


class Problem(NamedTuple):
    batch: int
    inputs: int
    outputs: int
    nnz: int
    tile: tuple[int, int]
    precision: str

    @property
    def size(self) -> int:
        return 2 if self.precision == "half" else 4

    @property
    def elements(self) -> int:
        return self.inputs * self.outputs

    @property
    def activation_bytes(self) -> int:
        return self.batch * (self.inputs + self.outputs) * self.size


def _dense(p: Problem) -> float:
    if p.elements > max(_LARGEST_SCRATCH, 32 * p.nnz):
        return float("inf")
    rebuild = _LAUNCH + 1.2 * (p.elements + p.nnz) * p.size / _MEMORY_BYTES
    moved = (p.elements * p.size + p.activation_bytes) / _MEMORY_BYTES
    multiply = _LAUNCH + max(moved, p.batch * p.elements / _MULTIPLY_ADDS[p.precision])
    return multiply if p.nnz == p.elements else rebuild + multiply


def _blocks(p: Problem) -> float:
    if min(p.tile) < SMALLEST_SIDE:
        return float("inf")
    loaded = p.nnz * p.size * (p.batch / min(p.tile) / _CACHE_BYTES + 1 / _MEMORY_BYTES)
    multiplied = 1.7 * p.batch * p.nnz / _MULTIPLY_ADDS[p.precision]
    in_turn = 0.3 * p.nnz / (p.outputs * min(p.tile))  # a program takes its blocks one after another
    return _LAUNCH + max(1.2 * loaded, multiplied, in_turn, p.activation_bytes / _MEMORY_BYTES)


def _by_rows(p: Problem, transposed: bool) -> float:
    """`row_dots` or `row_groups`, which read the values where they lie."""
    if p.batch > row_groups.LARGEST_BATCH:
        return float("inf")
    gathered = (tile_for(p.batch, 1, row_groups.LARGEST_BATCH) - 1) * p.size
    sharing = 1 if p.batch <= row_dots.LARGEST_BATCH else 2
    an_entry = (p.size + 2) / _MEMORY_BYTES + gathered / _CACHE_BYTES / sharing
    reorder = _LAUNCH + p.nnz * 32 / _CACHE_BYTES if transposed else 0
    return _LAUNCH * (1 + (p.batch > 1)) + p.nnz * an_entry + reorder


def _row_tiles(p: Problem) -> float:
    rows, samples = tile_shape(p.outputs, p.batch, p.size)
    strips = ceil_div(p.batch, samples)
    sharing = max(1.0, rows * p.nnz / p.elements)
    a_step = max(7.6e-6 if rows > 64 else 1.2e-5, samples * p.size / _CACHE_BYTES / sharing)
    in_turn = 0.22 * p.nnz / p.outputs
    around = 4 * _LAUNCH + p.nnz * 32 / _CACHE_BYTES + 2 * p.activation_bytes / _MEMORY_BYTES
    return around + max(p.nnz * strips * a_step, in_turn)


def _sampled(p: Problem) -> float:
    strips, filled = ceil_div(p.batch, SAMPLES), min(p.batch, SAMPLES) / SAMPLES
    sharing = max(1.0, (512 * p.nnz / p.elements) ** 0.5)
    a_step = max(1.2e-5, 2 * SAMPLES * p.size / _CACHE_BYTES / sharing) * max(filled, 0.3)
    around = 3 * _LAUNCH + p.nnz * 16 / _MEMORY_BYTES + 2 * p.activation_bytes / _MEMORY_BYTES
    return around + max(p.nnz * strips * a_step, 0.5 * strips)


@lru_cache(maxsize=4096)
def product_route(p: Problem, transposed: bool) -> str:
    costs = {
        "row_dots" if p.batch <= row_dots.LARGEST_BATCH else "row_groups": _by_rows(p, transposed),
        "row_tiles": _row_tiles(p),
        "blocks": _blocks(p),
        "dense": _dense(p),
    }
    return min(costs, key=costs.__getitem__)


@lru_cache(maxsize=4096)
def sampled_route(p: Problem) -> str:
    costs = {"sampled": _sampled(p), "blocks": _blocks(p), "dense": _dense(p)}
    return min(costs, key=costs.__getitem__)
