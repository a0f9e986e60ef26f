"""Lets `torch.vmap` run a linear layer over samples that each pick a mask."""

from typing import NamedTuple

from torch import Tensor

from ...runtime.torch_compat import (
    add_batch_dim,
    batch_level,
    innermost_level,
    outside_innermost_level,
    unwrap_batched,
)
from . import multitask_product


class PickedMask(NamedTuple):
    """Row `task` of a `MaskStack`'s words, where the scalar `task` is being mapped over."""

    stack: Tensor
    task: Tensor


def picked_linear(x: Tensor, weight: Tensor, bias: Tensor | None, mask: PickedMask) -> Tensor:
    """For checked operands. Mapping over the words themselves would copy a mask for each sample."""
    level = batch_level(mask.task)
    if level != innermost_level():
        raise RuntimeError("a layer cannot take a mask for each sample inside another transform")
    (tasks, _), (x, dim) = unwrap_batched(mask.task, level), unwrap_batched(x, level)
    with outside_innermost_level():  # inside it, recording a gradient takes a millisecond
        x = x.expand(len(tasks), *x.shape) if dim is None else x.movedim(dim, 0)
        out = multitask_product(x, weight, bias, mask.stack, tasks, False)
    return add_batch_dim(out, 0, level)
