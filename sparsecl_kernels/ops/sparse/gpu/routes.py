"""Picks a product's kernel by estimating each one's microseconds on the card at hand.

The constants were fitted on an H100.
"""

from functools import lru_cache
from typing import NamedTuple

from ....runtime.gpu.cards import Card
from ....runtime.gpu.costs import LAUNCH, dense_microseconds, size_of
from ....runtime.gpu.launch import ceil_div, tile_for
from . import row_groups, shared_tiles, spmv, two_four
from .blocks import SMALLEST_SIDE
from .row_tiles import tile_shape
from .sddmm import SAMPLES

_LARGEST_SCRATCH = 1 << 28  # elements; past it, a dense copy must be in proportion to the non-zeros
_CUSPARSELT_PLANNING = 200.0  # microseconds of the host's time


class Problem(NamedTuple):
    card: Card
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
    rebuild = LAUNCH + 1.2 * (p.elements + p.nnz) * p.size / p.card.memory_bytes
    return _cublas(p) if p.nnz == p.elements else rebuild + _cublas(p)


def suits_two_four(p: Problem) -> bool:
    """cuSPARSELt gains only on large weights."""
    takes = p.size == 2 and 2 * p.nnz <= p.elements and not (p.inputs | p.outputs) % two_four.SIDES
    return takes and min(p.inputs, p.outputs) > 2048


def _cublas(p: Problem) -> float:
    return dense_microseconds(p.card, p.batch, p.inputs, p.outputs, p.precision)


def _cusparselt(p: Problem) -> float:
    """From published measurements."""
    return _cublas(p) / (1.5 if p.batch >= 1024 else 1.25)


def _two_four(p: Problem, transposed: bool) -> float:
    """The values are compressed afresh, since an optimiser may have changed them.

    torch also plans each call afresh, so the route pays only where the GPU has enough to do to hide that.
    """
    if not suits_two_four(p):
        return float("inf")
    compress = 2 * LAUNCH + (7 if transposed else 3) * p.elements * p.size / p.card.memory_bytes
    return max(_dense(p) - _cublas(p) + compress + _cusparselt(p), _CUSPARSELT_PLANNING)


def _blocks(p: Problem) -> float:
    if min(p.tile) < SMALLEST_SIDE:
        return float("inf")
    loaded = p.nnz * p.size * (p.batch / min(p.tile) / p.card.cache_bytes + 1 / p.card.memory_bytes)
    multiplied = 1.7 * p.batch * p.nnz / p.card.multiply_adds[p.precision]
    in_turn = 0.3 * p.nnz / (p.outputs * min(p.tile))  # a program takes its blocks one after another
    return LAUNCH + max(1.2 * loaded, multiplied, in_turn, p.activation_bytes / p.card.memory_bytes)


def _by_rows(p: Problem, transposed: bool) -> float:
    """`spmv` or `row_groups`, which read the values where they lie."""
    grouped, samples = p.batch > spmv.LARGEST_BATCH, tile_for(p.batch, 1, row_groups.MOST_SAMPLES)
    strips = ceil_div(p.batch, samples)
    sharing = 2 if grouped and strips == 1 else 1
    an_entry = (p.size + 2) / p.card.memory_bytes + (samples - 1) * p.size / p.card.cache_bytes / sharing
    reorder = LAUNCH + p.nnz * 32 / p.card.cache_bytes if transposed else 0
    # A row costs as much as this many entries more, to add up its lanes and write its samples apart.
    entries = p.nnz + (128 * p.outputs if strips > 1 else 0)
    return LAUNCH * (1 + (p.batch > 1) + grouped) + strips * entries * an_entry + reorder


def _row_tiles(p: Problem) -> float:
    rows, samples = tile_shape(p.outputs, p.batch, p.size)
    strips = ceil_div(p.batch, samples)
    sharing = max(1.0, rows * p.nnz / p.elements)
    issuing = (7.6e-6 if rows > 64 else 1.2e-5) / p.card.pace
    a_step = max(issuing, samples * p.size / p.card.cache_bytes / sharing)
    in_turn = 0.22 * p.nnz / p.outputs
    around = 4 * LAUNCH + p.nnz * 32 / p.card.cache_bytes + 2 * p.activation_bytes / p.card.memory_bytes
    return around + max(p.nnz * strips * a_step, in_turn)


def _shared_tiles(p: Problem) -> float:
    if p.size != 2 or p.card.capability != (9, 0):
        return float("inf")
    if p.nnz >= 2**31 or p.elements > 512 * p.nnz:  # the plan has 32-bit offsets, and grows with the elements
        return float("inf")
    samples, splits = shared_tiles.variant_for(p.card, p.batch, p.inputs, p.outputs, p.nnz, False)[:2]
    blocks = splits * ceil_div(p.outputs, shared_tiles.SIDE) * ceil_div(p.batch, samples)
    in_turn = ceil_div(blocks, p.card.multiprocessors) * ceil_div(p.inputs, shared_tiles.SIDE * splits)
    # One block multiplies while another scatters.
    overlap = 0.8 if blocks > p.card.multiprocessors and samples > 64 else 1
    return 2 * LAUNCH + in_turn * overlap * (0.5 + samples / 155 + 5 * p.nnz / p.elements)


def _sddmm(p: Problem) -> float:
    strips, filled = ceil_div(p.batch, SAMPLES), min(p.batch, SAMPLES) / SAMPLES
    sharing = max(1.0, (512 * p.nnz / p.elements) ** 0.5)
    a_step = max(1.2e-5 / p.card.pace, 2 * SAMPLES * p.size / p.card.cache_bytes / sharing) * max(filled, 0.3)
    around = 3 * LAUNCH + p.nnz * 16 / p.card.memory_bytes + 2 * p.activation_bytes / p.card.memory_bytes
    return around + max(p.nnz * strips * a_step, 0.5 * strips)


def _in_place(p: Problem, transposed: bool) -> dict[str, float]:
    """The routes that make no other form of the weight."""
    return {
        "spmv" if p.batch <= spmv.LARGEST_BATCH else "row_groups": _by_rows(p, transposed),
        "row_tiles": _row_tiles(p),
        "blocks": _blocks(p),
        "shared_tiles": _shared_tiles(p),
    }


@lru_cache(maxsize=4096)
def spmm_routes(p: Problem, transposed: bool) -> tuple[str, ...]:
    """Fastest first. "row_tiles" is always among them, and takes any problem."""
    costs = _in_place(p, transposed) | {"two_four": _two_four(p, transposed), "dense": _dense(p)}
    return tuple(route for route in sorted(costs, key=costs.__getitem__) if costs[route] < float("inf"))


@lru_cache(maxsize=4096)
def frozen_route(p: Problem, is_compressed: bool, in_graph: bool) -> str:
    """Where the dense and 2:4 forms are kept. A CUDA graph replays cuSPARSELt without its planning."""
    costs = {"sparse": min(*_in_place(p, False).values(), _dense(p))}
    if _dense(p) < float("inf"):
        costs["dense"] = _cublas(p)
    if is_compressed:
        costs["two_four"] = max(_cusparselt(p), 0 if in_graph else _CUSPARSELT_PLANNING)
    return min(costs, key=costs.__getitem__)


@lru_cache(maxsize=4096)
def sddmm_route(p: Problem) -> str:
    costs = {"sddmm": _sddmm(p), "blocks": _blocks(p), "dense": _dense(p)}
    return min(costs, key=costs.__getitem__)
