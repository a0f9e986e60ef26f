"""The CPU kernels that can serve a convolution, and the work of each."""

from enum import Enum, auto
from math import ceil

from ..dense.costs import CACHED, blocked_work, multiply_add_vectors
from ..machine import Machine
from ..routing import Router, Work
from ..sparse import costs as linear
from .layout import Layout

_MOST_TAPS = 1024  # a plan's offsets have 16 bits
_UNFOLDED = 20_480  # elements of one image, up to which torch does without oneDNN


class Kernel(Enum):
    PANELS = auto()  # output pixels as the SIMD axis
    DEPTHWISE = auto()  # direct loops
    DENSE = auto()  # torch's convolution, on the rebuilt weight


PANELS, DEPTHWISE, DENSE = Kernel
Route = Kernel | linear.Kernel  # a pointwise convolution of channels-last images is a linear layer


@Router
def convolution(
    machine: Machine, layout: Layout, nnz: int, backward: bool, masked: bool
) -> dict[Route, Work]:
    way, sizes = "backward" if backward else "forward", (layout.rows, layout.columns, nnz)
    kind = "depthwise convolution" if layout.is_depthwise else "convolution"
    routes: dict[Route, Work] = {DENSE: {f"dense {kind} {way}": _dense_terms(machine, layout)}}
    if layout.taps > _MOST_TAPS or nnz >= 2**31:
        return routes
    indexing = linear.indexing_work(*sizes, backward) if masked else {}
    routes[PANELS] = {f"panels {way}": _panels_terms(machine, layout, nnz)} | indexing
    if masked:  # which may be new at every step
        routes[PANELS][f"planning panels {way}"] = {"call": 1, "entries": nnz, "rows": layout.rows}
    if layout.is_depthwise and layout.channels_last:
        routes[DEPTHWISE] = {f"depthwise {way}": _interleaved_terms(machine, layout, nnz)} | indexing
    elif layout.is_depthwise and not backward:
        routes[DEPTHWISE] = {"depthwise planes": _planar_terms(machine, layout, nnz)} | indexing
    if layout.is_linear and nnz and layout.pixels:
        product = linear.BOTH_GRADIENTS if backward else linear.FORWARD
        routes.update(linear.entrywise_routes(machine, product, layout.pixels, *sizes, masked).items())
        rebuilding: Work = {"pointwise weight": {"call": 1, "weights": layout.rows * layout.columns}}
        routes[linear.BLOCKED] = rebuilding | indexing
        for form in (linear.TRANSPOSED, linear.SAMPLED) if backward else (linear.FORWARD,):
            routes[linear.BLOCKED] |= blocked_work(machine, form, layout.pixels, layout.rows, layout.columns)
    return routes


def _panels_terms(machine: Machine, layout: Layout, nnz: int) -> dict[str, float]:
    (height, width), (stride, _), _, _, groups = layout.geometry
    vectors = ceil(layout.pixels / machine.lanes)
    interleaved = layout.channels_last and layout.interleaves(layout.channels)
    # A tile reads its input once for each column of the kernel, and a little above and below itself.
    read = vectors * layout.channels * width * min(height, stride + (height - 1) / 7)
    inside = min(1, layout.height / height) * min(1, layout.width / width)
    runs = read * inside * (stride + machine.lanes / layout.out_shape[3])
    inputs = layout.batch * layout.channels * layout.height * layout.width
    # Threads own images or slices of channels, so one image with few channels keeps only one busy.
    lone = layout.batch == 1 and layout.channels <= machine.lanes
    return {
        "call": 1,
        "entries": nnz,
        "entry vectors": nnz * vectors,
        "uncached entry vectors": nnz * vectors * (height > 3 or (height > 1 and stride > 1)),
        "entry vectors of a lone image": nnz * vectors * lone,
        "interleaved reads": read * interleaved,
        "interleaved runs": runs * interleaved,
        "planar reads": read * (not interleaved),
        "planar runs": runs * (not interleaved),
        "output vectors": vectors * layout.rows,
        "group vectors": vectors * groups,
        "tap vectors": vectors * layout.taps,
        "inputs": inputs,
        "uncached activations": max(inputs + layout.pixels * layout.rows - CACHED, 0),
        "turned inputs": inputs * (layout.channels_last and not interleaved),
    }


def _interleaved_terms(machine: Machine, layout: Layout, nnz: int) -> dict[str, float]:
    density = min(nnz / (layout.rows * layout.taps), 1)
    taps = layout.taps * (1 - (1 - density) ** machine.lanes)  # that some lane of a vector has
    vectors = ceil(layout.rows / machine.lanes)
    return {
        "call": 1,
        "entries": nnz,
        "pixels": layout.pixels,
        "input vectors": layout.batch * layout.height * layout.width * vectors,
        "output vectors": layout.pixels * vectors,
        "tap vectors": layout.pixels * vectors * taps,
        "taps of partial vectors": layout.pixels * taps * (layout.rows % machine.lanes > 0),
    }


def _planar_terms(machine: Machine, layout: Layout, nnz: int) -> dict[str, float]:
    planes = layout.batch * layout.rows
    written = layout.out_shape[2] * ceil(layout.out_shape[3] / machine.lanes)
    return {
        "call": 1,
        "planes": planes,
        "plane taps": planes * layout.taps,
        "input vectors": planes * layout.height * ceil(layout.width / machine.lanes),
        "entry vectors": layout.batch * nnz * written,
    }


def _dense_terms(machine: Machine, layout: Layout) -> dict[str, float]:
    """oneDNN reorders the weight on every call, and images too unless they are channels-last."""
    lanes, last, (kernel, _, _, _, groups) = machine.lanes, layout.channels_last, layout.geometry
    read = layout.batch * layout.height * layout.width * ceil(layout.channels / lanes)
    written, weights = layout.pixels * ceil(layout.rows / lanes), layout.rows * layout.columns
    if layout.is_depthwise:
        vectors: float = written * layout.taps
    else:
        vectors = groups * multiply_add_vectors(machine, layout.pixels, layout.columns, layout.rows // groups)
    unfolded = layout.batch == groups == 1 and min(kernel) <= 3 and read * lanes <= _UNFOLDED
    # oneDNN leaves some of these to a general loop.
    unusual = layout.taps > 9 or min(layout.height, layout.width) < max(kernel)
    return {
        "call": 1,
        "oneDNN call": not unfolded,
        "weights": weights,
        "turned weights": weights * (last and layout.taps > 1),
        "uncached weights": max(weights - CACHED, 0),
        "vectors": vectors,
        "unfolded vectors": vectors * unfolded,
        "vectors of large kernels": vectors * unusual,
        "vectors of few channels": vectors * max(lanes / layout.channels - 1, 0),
        "input vectors": read,
        "output vectors": written,
        "uncached activations": max((read + written) * lanes - CACHED, 0),
        "planar input vectors": read * (not last),
        "planar output vectors": written * (not last),
    }
