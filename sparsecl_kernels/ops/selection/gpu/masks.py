"""Global top-k masks. Several tensors are ranked in place, through a table of their addresses."""

from itertools import accumulate
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....runtime.gpu.launch import ceil_div
from ....runtime.gpu.primitives import Pointer, Scalar, Tile, left_in, load_float
from ....runtime.torch_compat import foreach_copy_
from .. import new_masks
from .keys import key_step
from .layout import segments_of
from .segments import select
from .threshold_filter import TILE, mark_largest

# The table has a row a tensor. Each tensor starts a new tile, so a tile never spans two.
_FIRST_TILE, _SIZE, _ADDRESS, _FIELDS = (tl.constexpr(field) for field in range(4))
_MOST_DRAWN = 4096  # each draw searches the table, which takes registers


class Joined(NamedTuple):
    table: Any
    tensors: Any
    example: Any  # a tensor that gives the scores' type


@triton.jit
def _entry(source: Joined, tile: Tile) -> Pointer:
    """The table's row for the tensor that owns `tile`."""
    tile, left = tile.to(tl.int32), tl.cast(source.tensors, tl.int32)
    found = tile * 0
    while left > 1:
        half = left // 2
        found += tl.where(
            tl.load(source.table + (found + half) * _FIELDS + _FIRST_TILE).to(tl.int32) <= tile, half, 0
        )
        left -= half
    return source.table + found * _FIELDS


@triton.jit
def _read(source: Joined, row: Scalar, tile: Tile, offsets: Tile) -> tuple[Tile, Tile]:
    entry = _entry(source, tile)
    tile -= tl.load(entry + _FIRST_TILE)
    first = tl.load(entry + _ADDRESS).to(source.example.dtype) + tile * TILE
    filled = left_in(tl.load(entry + _SIZE), tile, TILE)
    return load_float(first + offsets, offsets < filled), filled


@triton.jit
def _read_magnitudes(source: Joined, row: Scalar, tile: Tile, offsets: Tile) -> tuple[Tile, Tile]:
    values, filled = _read(source, row, tile, offsets)
    return tl.abs(values), filled


def topk_mask(scores: list[Tensor], k: int, magnitude: bool) -> list[Tensor]:
    masks = new_masks(scores)
    dtype = scores[0].dtype if all(each.dtype is scores[0].dtype for each in scores) else torch.float32
    flat = [each.to(dtype).contiguous().view(-1) for each in scores if each.numel()]
    filled = [mask for mask in masks if len(mask)]
    if len(flat) == 1:
        select(segments_of(flat[0], None, 0, 1), k, filled[0], None, False, magnitude)
    elif flat:
        _select_across(flat, filled, k, magnitude)
    return masks


def _select_across(scores: list[Tensor], masks: list[Tensor], k: int, magnitude: bool) -> None:
    example, tile_words = scores[0], TILE.value // 32
    *firsts, tiles = accumulate((ceil_div(len(each), TILE.value) for each in scores), initial=0)
    rows = [(first, len(each), each.data_ptr()) for first, each in zip(firsts, scores, strict=True)]
    table = torch.tensor(rows, device="cpu", pin_memory=example.is_cuda).to(example.device, non_blocking=True)
    source, words = Joined(table, len(rows), example), masks[0].new_empty(tiles * tile_words)
    read = _read_magnitudes if magnitude else _read
    mark_largest(words[None], read, source, tiles * TILE.value, k, key_step(example, None), _MOST_DRAWN)
    parts = [
        words.narrow(0, first * tile_words, len(mask)) for first, mask in zip(firsts, masks, strict=True)
    ]
    foreach_copy_(masks, parts)
