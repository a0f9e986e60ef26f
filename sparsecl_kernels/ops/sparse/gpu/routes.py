"""Picks a product's kernel by estimating each one's microseconds. The constants were fitted on an H100."""

from functools import lru_cache
from typing import NamedTuple

from ....runtime.gpu.costs import (
    CACHE_BYTES,
    LAUNCH,
    MEMORY_BYTES,
    MULTIPLY_ADDS,
    MULTIPROCESSORS,
    dense_microseconds,
    size_of,
)
from ....runtime.gpu.launch import ceil_div, tile_for
from . import row_groups, shared_tiles, spmv
from .blocks import SMALLEST_SIDE
from .row_tiles import tile_shape
from .sddmm import SAMPLES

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
        return size_of(self.precision)

    @property
    def elements(self) -> int:
        return self.inputs * self.outputs

    @property
    def activation_bytes(self) -> int:
        return self.batch * (self.inputs + self.outputs) * self.size


def _dense(p: Problem) -> float:
    if p.elements > max(_LARGEST_SCRATCH, 32 * p.nnz):
        return float("inf")
    rebuild = LAUNCH + 1.2 * (p.elements + p.nnz) * p.size / MEMORY_BYTES
    multiply = dense_microseconds(p.batch, p.inputs, p.outputs, p.precision)
    return multiply if p.nnz == p.elements else rebuild + multiply


def _blocks(p: Problem) -> float:
    if min(p.tile) < SMALLEST_SIDE:
        return float("inf")
    loaded = p.nnz * p.size * (p.batch / min(p.tile) / CACHE_BYTES + 1 / MEMORY_BYTES)
    multiplied = 1.7 * p.batch * p.nnz / MULTIPLY_ADDS[p.precision]
    in_turn = 0.3 * p.nnz / (p.outputs * min(p.tile))  # a program takes its blocks one after another
    return LAUNCH + max(1.2 * loaded, multiplied, in_turn, p.activation_bytes / MEMORY_BYTES)


def _by_rows(p: Problem, transposed: bool) -> float:
    """`spmv` or `row_groups`, which read the values where they lie."""
    grouped, samples = p.batch > spmv.LARGEST_BATCH, tile_for(p.batch, 1, row_groups.MOST_SAMPLES)
    strips = ceil_div(p.batch, samples)
    sharing = 2 if grouped and strips == 1 else 1
    an_entry = (p.size + 2) / MEMORY_BYTES + (samples - 1) * p.size / CACHE_BYTES / sharing
    reorder = LAUNCH + p.nnz * 32 / CACHE_BYTES if transposed else 0
    # A row costs as much as this many entries more, to add up its lanes and write its samples apart.
    entries = p.nnz + (128 * p.outputs if strips > 1 else 0)
    return LAUNCH * (1 + (p.batch > 1) + grouped) + strips * entries * an_entry + reorder


def _row_tiles(p: Problem) -> float:
    rows, samples = tile_shape(p.outputs, p.batch, p.size)
    strips = ceil_div(p.batch, samples)
    sharing = max(1.0, rows * p.nnz / p.elements)
    a_step = max(7.6e-6 if rows > 64 else 1.2e-5, samples * p.size / CACHE_BYTES / sharing)
    in_turn = 0.22 * p.nnz / p.outputs
    around = 4 * LAUNCH + p.nnz * 32 / CACHE_BYTES + 2 * p.activation_bytes / MEMORY_BYTES
    return around + max(p.nnz * strips * a_step, in_turn)


def _shared_tiles(p: Problem) -> float:
    if p.nnz >= 2**31 or p.elements > 512 * p.nnz:  # the plan has 32-bit offsets, and grows with the elements
        return float("inf")
    samples, splits = shared_tiles.variant_for(p.batch, p.inputs, p.outputs, p.nnz, False)[:2]
    blocks = splits * ceil_div(p.outputs, shared_tiles.SIDE) * ceil_div(p.batch, samples)
    in_turn = ceil_div(blocks, MULTIPROCESSORS) * ceil_div(p.inputs, shared_tiles.SIDE * splits)
    overlap = 0.8 if blocks > MULTIPROCESSORS and samples > 64 else 1  # one multiplies as another scatters
    return 2 * LAUNCH + in_turn * overlap * (0.5 + samples / 155 + 5 * p.nnz / p.elements)


def _sddmm(p: Problem) -> float:
    strips, filled = ceil_div(p.batch, SAMPLES), min(p.batch, SAMPLES) / SAMPLES
    sharing = max(1.0, (512 * p.nnz / p.elements) ** 0.5)
    a_step = max(1.2e-5, 2 * SAMPLES * p.size / CACHE_BYTES / sharing) * max(filled, 0.3)
    around = 3 * LAUNCH + p.nnz * 16 / MEMORY_BYTES + 2 * p.activation_bytes / MEMORY_BYTES
    return around + max(p.nnz * strips * a_step, 0.5 * strips)


@lru_cache(maxsize=4096)
def spmm_route(p: Problem, transposed: bool, has_shared_tiles: bool) -> str:
    costs = {
        "spmv" if p.batch <= spmv.LARGEST_BATCH else "row_groups": _by_rows(p, transposed),
        "row_tiles": _row_tiles(p),
        "blocks": _blocks(p),
        "shared_tiles": _shared_tiles(p) if has_shared_tiles else float("inf"),
        "dense": _dense(p),
    }
    return min(costs, key=costs.__getitem__)


@lru_cache(maxsize=4096)
def sddmm_route(p: Problem) -> str:
    costs = {"sddmm": _sddmm(p), "blocks": _blocks(p), "dense": _dense(p)}
    return min(costs, key=costs.__getitem__)
