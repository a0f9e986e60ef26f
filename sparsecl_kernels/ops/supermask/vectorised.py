"""Lets `torch.vmap` run a linear layer over many masks without unpacking them."""

import math
from typing import Any

import torch
from torch import Tensor

from ...formats.mask_stack import MaskStack
from . import stacked_linear


def is_mapped(tensor: Tensor) -> bool:
    return not torch.compiler.is_compiling() and torch._C._functorch.is_batchedtensor(tensor)


def mapped_linear(x: Tensor, weight: Tensor, words: Tensor) -> Tensor:
    """`linear(x, weight)` under a mask whose `words` are being mapped over, as `x` may be. No gradient."""
    return _MappedLinear.apply(x, weight, words)


class _MappedLinear(torch.autograd.Function):
    """Only its vmap rule ever runs."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(
        info: Any, dims: tuple[Any, ...], x: Tensor, weight: Tensor, words: Tensor
    ) -> tuple[Tensor, int]:
        masks = MaskStack(words.movedim(dims[2], 0), weight.shape)
        tasks = () if dims[0] is None else (len(masks),)
        if tasks:
            x = x.movedim(dims[0], -1)
        leading = x.shape[: -1 - len(tasks)]
        out = stacked_linear(x.reshape(math.prod(leading), weight.shape[1], *tasks), weight, masks)
        return out.view(*leading, *out.shape[1:]), len(leading) + 1
