"""How a parameter lays out a layer's weight, and how a number for each weight passes between two layouts."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..formats.pattern import Pattern
from ..ops.fingerprint import BITS, fingerprint_of
from ..ops.sparse import gather_values, scatter_values


class Layout(NamedTuple):
    """Of a weight of `weight_shape`: its values at `pattern`, or all of it, perhaps `transposed`."""

    weight_shape: tuple[int, ...]
    pattern: Pattern | None = None
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the parameter."""
        if self.pattern is not None:
            return (self.pattern.nnz,)
        return self.weight_shape[::-1] if self.transposed else self.weight_shape

    def tag(self) -> str:
        """The same in every process, and different for another layout of the weight."""
        if self.pattern is None:
            return "transposed" if self.transposed else "dense"
        bits = fingerprint_of([self.pattern.crow, self.pattern.col])[:BITS]
        return "".join(map(str, bits.int().tolist()))


def relaid(tensor: Tensor, old: Layout, new: Layout) -> Tensor:
    """`tensor` in the new layout, with zeros for the entries that the old one lacks."""
    source, target = (each.pattern and each.pattern.to(tensor.device) for each in (old, new))
    if source and target:
        return _looked_up(tensor, source.positions(), target.positions())
    if source:
        tensor = scatter_values(tensor, source.crow, source.col, source.shape[1]).view(old.weight_shape)
    tensor = tensor.T if old.transposed else tensor
    if target:
        return gather_values(tensor.reshape(target.shape), target.crow, target.col)
    return (tensor.T if new.transposed else tensor).contiguous()


def _looked_up(values: Tensor, positions: Tensor, wanted: Tensor) -> Tensor:
    if not len(positions):
        return values.new_zeros(wanted.shape)
    places = torch.searchsorted(positions, wanted).clamp_max_(len(positions) - 1)
    return values[places].masked_fill_(positions[places] != wanted, 0)
