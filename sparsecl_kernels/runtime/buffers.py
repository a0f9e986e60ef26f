"""Large CPU outputs, in memory that earlier outputs have finished with.

The C allocator hands large blocks back to the system, and faulting their pages in again takes longer than an
int8 product does.
"""

import math
import mmap
import weakref
from collections import defaultdict

import torch
from torch import Tensor

SMALLEST_BYTES = 1 << 17  # where glibc starts to map each block afresh
MOST_SPARE_BYTES = 1 << 28

_spare: defaultdict[int, list[mmap.mmap]] = defaultdict(list)


def recycled_empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """`torch.empty`. The memory is used again once this tensor and all its views are gone."""
    count = math.prod(shape)
    if (size := count * dtype.itemsize) < SMALLEST_BYTES:
        return torch.empty(shape, dtype=dtype, device="cpu")
    capacity = 1 << (size - 1).bit_length()  # pages that are never touched cost nothing
    try:
        block = _spare[capacity].pop()
    except IndexError:
        block = mmap.mmap(-1, capacity, mmap.MAP_PRIVATE)
    lease = memoryview(block)
    weakref.finalize(lease, _keep, block).atexit = False
    return torch.frombuffer(lease, dtype=dtype, count=count).resize_(shape)


def _keep(block: mmap.mmap) -> None:
    spare = sum(capacity * len(blocks) for capacity, blocks in list(_spare.items()))
    if spare + len(block) <= MOST_SPARE_BYTES:
        _spare[len(block)].append(block)
