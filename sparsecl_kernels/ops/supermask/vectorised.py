"""Lets `torch.vmap` run a linear layer over many masks without unpacking them."""

import math

import torch
from torch import Tensor

from ...formats.mask_stack import MaskStack
from ...runtime.torch_compat import add_batch_dim, batch_level, is_batched, unwrap_batched
from . import stacked_linear


def is_mapped(tensor: Tensor) -> bool:
    return not torch.compiler.is_compiling() and is_batched(tensor)


def mapped_linear(x: Tensor, weight: Tensor, words: Tensor) -> Tensor:
    """`linear(x, weight)` under a mask whose `words` are being mapped over, as `x` may be. No gradient.

    A registered vmap rule would do the same, at several times the cost of a small layer's kernel.
    """
    leading, level = x.shape[:-1], batch_level(words)
    x, x_dim = unwrap_batched(x.reshape(math.prod(leading), x.shape[-1]), level)
    words, words_dim = unwrap_batched(words, level)
    masks = MaskStack(words.movedim(words_dim or 0, 0), weight.shape)
    out = stacked_linear(x if x_dim is None else x.movedim(x_dim, -1), weight, masks)
    return add_batch_dim(out.view(*leading, *out.shape[1:]), len(leading) + 1, level)
