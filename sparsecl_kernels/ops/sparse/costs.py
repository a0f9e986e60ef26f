"""The CPU kernels that can serve a sparse or masked product, and the work of each."""

from enum import Enum, auto
from math import ceil, expm1

from ..dense.costs import CACHED, blocked_work, dense_work
from ..machine import Machine
from ..routing import Router, Work

_PANEL_VECTORS = 4
_TILE_COLUMNS = 192
_WINDOW = 64
_FEW_SAMPLES = 48  # beyond which the bitmap kernels' samples leave the cache
_CACHED_GRANULES = 10_000  # floats


class Kernel(Enum):
    INDEXED = auto()  # a few samples, gathered through the pattern's own indices
    BITMAP = auto()  # a few samples, against dense rows that are rebuilt in registers
    TILED = auto()  # samples as the SIMD axis
    DENSE = auto()  # a dense product, on strips that are rebuilt in cache
    BLOCKED = auto()  # a dense product that masks or expands the weight as it packs it


# Looking a member up on its class takes longer than some kernels do.
INDEXED, BITMAP, TILED, DENSE, BLOCKED = Kernel
# The products: `x @ W.T`, `grad @ W`, `grad.T @ x` at the pattern, and the last two at once.
FORWARD, TRANSPOSED, SAMPLED, BOTH_GRADIENTS = "forward", "transposed", "outer", "both gradients"


@Router
def linear(
    machine: Machine, product: str, batch: int, rows: int, columns: int, nnz: int, masked: bool
) -> dict[Kernel, Work]:
    sizes = batch, rows, columns, nnz, masked
    routes, stored = entrywise_routes(machine, product, *sizes), "dense" if masked else "values"
    for each in (TRANSPOSED, SAMPLED) if product == BOTH_GRADIENTS else (product,):
        routes[DENSE] = routes.get(DENSE, {}) | _strips_work(machine, each, *sizes)
        routes[BLOCKED] = routes.get(BLOCKED, {}) | blocked_work(machine, each, *sizes[:3], stored=stored)
        if batch <= _FEW_SAMPLES:
            routes[BITMAP] = routes.get(BITMAP, {}) | _bitmap_work(machine, each, *sizes)
    return routes


def entrywise_routes(
    machine: Machine, product: str, batch: int, rows: int, columns: int, nnz: int, masked: bool
) -> dict[Kernel, Work]:
    """Those that visit only the entries. A mask may be new at each step, so it pays for its plan."""
    sizes = machine, product, batch, rows, columns, nnz
    routes = {TILED: _tiled_work(*sizes)}
    if batch <= machine.lanes:
        routes[INDEXED] = _indexed_work(*sizes)
    if masked:
        for work in routes.values():
            work |= indexing_work(rows, columns, nnz, product in (SAMPLED, BOTH_GRADIENTS))
        form, sides = (FORWARD, (rows, columns)) if product == FORWARD else (TRANSPOSED, (columns, rows))
        planning = {
            "call": 1,
            "entries": nnz,
            "segments": _segments(*sides, nnz),
            "rows": rows,
            "columns": columns,
        }
        routes[TILED][f"planning {form}"] = planning
    return routes


def indexing_work(rows: int, columns: int, nnz: int, scatters: bool) -> Work:
    """Of finding a mask's indices, and moving values between them and a dense weight."""
    return {"scattering" if scatters else "gathering": _pass_over(rows, columns, nnz)}


def _pass_over(rows: int, columns: int, nnz: int) -> dict[str, float]:
    weights = rows * columns
    uncached = max(weights - CACHED, 0)
    return {"call": 1, "rows": rows, "weights": weights, "uncached weights": uncached, "entries": nnz}


def _segments(rows: int, columns: int, nnz: int) -> float:
    """How many of the tiles' rows hold an entry, if the entries lie at random."""
    places = rows * ceil(columns / _TILE_COLUMNS)
    return -places * expm1(-nnz / places)


def _tiled_work(machine: Machine, product: str, batch: int, rows: int, columns: int, nnz: int) -> Work:
    vectors = ceil(batch / machine.lanes)
    panels = ceil(vectors / _PANEL_VECTORS)
    segments = _segments(rows, columns, nnz) if product == FORWARD else _segments(columns, rows, nnz)
    terms = {
        "call": 1,
        "entries": nnz,
        "uncached entries": max(nnz - CACHED, 0),
        "entry panels": nnz * panels,
        "uncached entry panels": max(nnz - CACHED, 0) * panels,
        "entry vectors": nnz * vectors,
        "segment panels": segments * panels,
        "vectors": vectors,
        "input vectors": columns * vectors,
        "output vectors": rows * vectors,
        "row panels": rows * panels,
        "column panels": min(columns, nnz) * panels,
        "uncached activations": max(batch * (rows + columns) - CACHED, 0),
    }
    return {f"tiled {product}": terms}


def _indexed_work(machine: Machine, product: str, batch: int, rows: int, columns: int, nnz: int) -> Work:
    granule = 1 << (batch - 1).bit_length()
    terms: dict[str, float] = {
        "call": 1,
        "entries": nnz,
        "entries of several samples": nnz * (batch > 1),
        "entry samples": nnz * granule,
        "uncached entry samples": nnz * granule * (columns * granule > _CACHED_GRANULES),
        "rows": rows,
        "inputs": columns * granule,
        "outputs": rows * granule,
    }
    return {f"indexed {product}": terms}


def _bitmap_work(
    machine: Machine, product: str, batch: int, rows: int, columns: int, nnz: int, masked: bool
) -> Work:
    passes, vectors = ceil(batch / (6 if machine.lanes == 16 else 4)), rows * ceil(columns / machine.lanes)
    one = product == FORWARD and batch == 1 and not masked
    if one and machine.lanes == 16 and 6 * nnz < rows * columns:  # the sample is then looked up in registers
        windows = rows * ceil(columns / _WINDOW)
        return {"look-up": {"call": 1, "rows": rows, "windows": windows, "entries": nnz}}
    terms = _pass_over(rows, columns, nnz) | {
        "expansions": vectors * passes,
        "vectors": vectors * batch,
        "uncached vectors": vectors * batch * (columns * batch > _CACHED_GRANULES),
        "inputs": columns * batch,
        "outputs": rows * batch,
    }
    return {f"{'masked ' * masked}bitmap {product}": terms}


def _strips_work(
    machine: Machine, product: str, batch: int, rows: int, columns: int, nnz: int, masked: bool
) -> Work:
    work = dense_work(machine, product, batch, rows, columns)
    if nnz < rows * columns or (product == SAMPLED and not masked):
        work[f"{'masked ' * masked}strips {product}"] = _pass_over(rows, columns, nnz)
    return work
