"""Keeps memory alive for the CUDA graphs that hold its address.

A layer frees its indices, mask and plans when its pattern changes. A graph that was captured before must not
find other tensors in their place.
"""

from bisect import bisect_right
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..torch_compat import capturing_graph, tree_leaves

_NO_POOL = (0, 0)


def _unpooled_bounds() -> list[int]:
    """Where each stretch of memory outside the graphs' pools starts and ends, in order."""
    if torch.cuda.get_allocator_backend() != "native":  # it has no such pools, and no snapshot
        return [0]
    segments = [each for each in torch.cuda.memory_snapshot() if each["segment_pool_id"] == _NO_POOL]
    return sorted(each["address"] + offset for each in segments for offset in (0, each["total_size"]))


class _Held:
    """One graph's storages. What lies in a graph's own pool is that graph's to reuse, and is never held."""

    def __init__(self) -> None:
        self._bounds = _unpooled_bounds()
        self._storages: dict[int, torch.UntypedStorage] = {}

    def add(self, storage: torch.UntypedStorage) -> None:
        address = storage.data_ptr()
        if bisect_right(self._bounds, address) % 2:
            self._storages[address] = storage


_held: WeakKeyDictionary[Any, _Held] = WeakKeyDictionary()


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def keep_for_graph(read: Any) -> None:
    """Holds the tensors in a nest of containers for as long as the graph that is being captured lives."""
    graph = capturing_graph()
    if graph not in _held:
        _held[graph] = _Held()
    for each in tree_leaves(read):
        if isinstance(each, Tensor):
            _held[graph].add(each.untyped_storage())
