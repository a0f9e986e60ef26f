"""Masked products in plain PyTorch."""

import torch
from torch import Tensor

from ...runtime.bits import unpack_bits
from ..products import dense_outer, dense_product


def apply_mask(dense: Tensor, words: Tensor, straight_through: bool) -> Tensor:
    return torch.where(unpack_bits(words, dense.numel()).view(dense.shape), dense, 0).contiguous()


def masked_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, words: Tensor, transposed: bool, straight_through: bool
) -> Tensor:
    return dense_product(x, apply_mask(weight, words, False), bias, transposed)


def masked_outer(a: Tensor, b: Tensor, words: Tensor) -> Tensor:
    return apply_mask(dense_outer(a, b), words, False)
