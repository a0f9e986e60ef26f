"""A pattern on disk: its indices or a bitmap, whichever is smaller."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..runtime.bits import word_count
from .bit_mask import BitMask
from .pattern import Pattern


def with_packed_patterns(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A state dict in which `bitmap` takes the place of `crow` and `col`, wherever that saves room."""
    packed = dict(state)
    for prefix in [key.removesuffix("geometry") for key in state if key.rpartition(".")[2] == "geometry"]:
        crow, col = state.get(prefix + "crow"), state.get(prefix + "col")
        if crow is not None and col is not None:
            rows, columns = state[prefix + "geometry"][:2].tolist()
            if word_count(rows * columns) * torch.int32.itemsize < crow.nbytes + col.nbytes:
                mask = Pattern(
                    packed.pop(prefix + "crow"), packed.pop(prefix + "col"), (rows, columns)
                ).to_mask()
                packed[prefix + "bitmap"] = BitMask.from_bool(mask).words
    return packed


def unpack_pattern(state: dict[str, Any], prefix: str, shape: tuple[int, int]) -> None:
    """Gives one layer's entries of a state dict `crow` and `col` again, in place."""
    if prefix + "bitmap" in state:
        pattern = Pattern.from_mask(BitMask(state.pop(prefix + "bitmap"), shape).to_bool())
        state[prefix + "crow"], state[prefix + "col"] = pattern.crow, pattern.col
