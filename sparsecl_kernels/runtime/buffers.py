"""Large CPU outputs, in memory that earlier outputs have finished with.

The C allocator hands large blocks back to the system, and faulting their pages in again takes longer than an
int8 product does.
"""

import math
import mmap
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

SMALLEST_BYTES = 1 << 17  # where glibc starts to map each block afresh
MOST_SPARE_BYTES = 1 << 28

_CPU = torch.device("cpu")
_spare: defaultdict[int, list[mmap.mmap]] = defaultdict(list)
# By the id of a weak reference to the view that a tensor holds: that reference, and the view's block.
_lent: dict[int, tuple[object, mmap.mmap]] = {}


def recycled_empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """`torch.empty`. The memory is used again once this tensor and all its views are gone."""
    return allocator(shape, dtype)()


def allocator(shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Callable[[], Tensor]:
    """`recycled_empty` for one shape, with the least work a call."""
    count = math.prod(shape)
    if not SMALLEST_BYTES <= (size := count * dtype.itemsize) <= MOST_SPARE_BYTES:
        return partial(torch.empty, shape, dtype=dtype, device=_CPU)
    capacity = 1 << (size - 1).bit_length()  # pages that are never touched cost nothing
    return partial(_lend, shape, dtype, count, capacity)


def _lend(shape: tuple[int, ...], dtype: torch.dtype, count: int, capacity: int) -> Tensor:
    try:
        block = _spare[capacity].pop()
    except IndexError:
        block = _new_block(capacity)
    view = memoryview(block)
    watcher = weakref.ref(view, _take_back)
    _lent[id(watcher)] = watcher, block
    return torch.frombuffer(view, dtype=dtype, count=count).resize_(shape)


def _new_block(capacity: int) -> mmap.mmap:
    """Spare blocks are freed here, so that a warm call has nothing to count."""
    if sum(size * len(blocks) for size, blocks in list(_spare.items())) > MOST_SPARE_BYTES:
        _spare.clear()
    return mmap.mmap(-1, capacity, mmap.MAP_PRIVATE)


def _take_back(watcher: object, lent: Any = _lent, spare: Any = _spare) -> None:
    """It keeps its own names for the tables, since a tensor may outlive the module's."""
    block = lent.pop(id(watcher))[1]
    if len(blocks := spare[len(block)]) * len(block) < MOST_SPARE_BYTES // 4:
        blocks.append(block)
