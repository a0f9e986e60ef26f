"""Which CPU kernel serves a convolution.

Costs are rough cycles of one core. They depend on sizes and the kind of CPU alone, so that calls repeat bit
for bit.
"""

from enum import Enum, auto
from functools import lru_cache
from math import ceil

import torch

from ...runtime.extension import Kernels
from ..machine import Machine, machine_of
from ..sparse import costs as linear
from .layout import Layout

_MOST_TAPS = 1024  # a plan's offsets have 16 bits
_UNFOLDED = 20_480  # elements of one image, up to which torch does without oneDNN
_CAUTION = 0.9  # torch's convolution can never be much slower than a dense layer, and ours can
_PLANNING = 20  # an entry


class Kernel(Enum):
    PANELS = auto()  # output pixels as the SIMD axis
    DEPTHWISE = auto()  # direct loops
    DENSE = auto()  # torch's convolution, on the rebuilt weight


PANELS, DEPTHWISE, DENSE = Kernel
Route = Kernel | linear.Kernel  # a pointwise convolution of channels-last images is a linear layer


@lru_cache(maxsize=4096)
def choose(
    extension: Kernels, layout: Layout, dtype: torch.dtype, entries: int, backward: bool, masked: bool
) -> Route:
    if layout.taps > _MOST_TAPS or entries >= 2**31:
        return DENSE
    machine = machine_of(extension, dtype)
    gathering = masked * linear.gathering_cost(machine, layout.rows, layout.columns)
    planning = masked * _PLANNING * entries  # since a mask may be new at every step
    costs: dict[Route, float] = {
        DENSE: _CAUTION * _dense_cost(machine, layout, dtype, backward),
        PANELS: _panels_cost(machine, layout, entries, backward) + gathering + planning,
    }
    if layout.is_depthwise and (layout.channels_last or not backward):
        costs[DEPTHWISE] = _depthwise_cost(machine, layout, entries, backward) + gathering
    if layout.is_linear and entries and layout.pixels:
        product = linear.BOTH_GRADIENTS if backward else linear.FORWARD
        sizes = layout.pixels, layout.rows, layout.columns, entries
        costs.update(linear.entrywise_costs(machine, product, *sizes, masked).items())
    return min(costs, key=costs.__getitem__)


def _panels_cost(machine: Machine, layout: Layout, entries: int, backward: bool) -> float:
    (height, width), (stride, _), _, _, groups = layout.geometry
    vectors = ceil(layout.pixels / machine.lanes)
    interleaved = layout.channels_last and layout.interleaves(layout.channels)
    # A tile reads its input once for each column of the kernel, and a little above and below itself.
    read = layout.channels * width * min(height, stride + (height - 1) / 7)
    inside = min(1, layout.height / height) * min(1, layout.width / width)
    runs = inside * (stride + machine.lanes / layout.out_shape[3])
    moved = read * (6 + 0.4 * runs if interleaved else 2.7 + 1.6 * runs) + 10 * layout.rows + 70 * groups
    per_vector = 1.15 if height > 3 or (height > 1 and stride > 1) else 0.83  # such panels outgrow the cache
    cycles = entries * (2.7 + per_vector * vectors) + vectors * (moved + 6 * layout.taps)
    inputs = layout.batch * layout.channels * layout.height * layout.width / machine.lanes
    if layout.channels_last and not interleaved:
        cycles += 45 * inputs
    if not backward:
        return cycles + 30_000
    # Threads own images or slices of channels, so one image with few channels keeps only one busy.
    idle = 2 if layout.batch == 1 and layout.channels <= machine.lanes else 1
    return idle * 3 * cycles + 10 * inputs - 15 * layout.rows * vectors + 70_000


def _depthwise_cost(machine: Machine, layout: Layout, entries: int, backward: bool) -> float:
    density = entries / (layout.rows * layout.taps)
    taps = layout.taps * (1 - (1 - min(density, 1)) ** machine.lanes)  # that some lane of a vector has
    vectors, padding = ceil(layout.rows / machine.lanes), layout.geometry.padding
    if layout.rows % machine.lanes and machine.lanes < 16:
        vectors += 6  # only AVX-512 loads part of a vector at once
    if backward:
        plane = (layout.height + 2 * padding[0]) * (layout.width + 2 * padding[1])
        cycles = vectors * (layout.pixels * (5 + 2.5 * taps) + 12 * layout.batch * plane) + 20 * entries
    elif layout.channels_last:
        cycles = layout.pixels * (vectors * (6 + 1.7 * taps) + 12)
    else:
        read = layout.height * ceil(layout.width / machine.lanes)
        written = layout.out_shape[2] * ceil(layout.out_shape[3] / machine.lanes)
        cycles = layout.batch * layout.rows * (50 + 5 * read + layout.taps * (3.7 + 2.2 * density * written))
    return cycles + 30_000


def _dense_cost(machine: Machine, layout: Layout, dtype: torch.dtype, backward: bool) -> float:
    """oneDNN reorders the weight on every call, and images too unless they are channels-last."""
    lanes, last, (kernel, stride, _, _, groups) = machine.lanes, layout.channels_last, layout.geometry
    read = layout.batch * layout.height * layout.width * ceil(layout.channels / lanes)
    written = layout.pixels * ceil(layout.rows / lanes)
    if layout.is_depthwise:
        # oneDNN leaves some gradients to a general loop.
        unusual = layout.taps > 9 or min(layout.height, layout.width) < max(kernel)
        unusual |= dtype is not torch.float32 and max(stride) > 1
        slow = machine.dense > 1 or (backward and unusual)
        arithmetic = written * layout.taps * (1.3 if backward else 0.85) * (35 if slow else 1)
    else:
        products = layout.pixels * layout.columns * groups * ceil(layout.rows / groups / lanes)
        arithmetic = products * machine.dense * (2.3 if backward else 1.05)
    moved = (2 * read + 6 * written if last else 19 * read + 22 * written) * (3.5 if backward else 1)
    weights = layout.rows * layout.columns / lanes * (55 if last and layout.taps > 1 else 35)
    fixed = 3 * weights + 750_000 if backward else weights + 320_000
    if layout.batch == groups == 1 and min(kernel) <= 3 and read * lanes <= _UNFOLDED:
        fixed /= 2
    return arithmetic + moved + fixed
