"""Lookups, sums and norms on the C++ kernels, each in one pass and into recycled memory."""

import torch
from torch import Tensor

from ...runtime.buffers import recycled_empty
from ...runtime.extension import kernels
from ...runtime.op import contiguous
from . import reference


def int8_embedding(ids: Tensor, values: Tensor, scales: Tensor, column_scales: Tensor | None) -> Tensor:
    width = values.shape[1]
    out = recycled_empty(*ids.shape, width)
    if width:
        table = values.contiguous().view(torch.uint8), scales.contiguous(), contiguous(column_scales)
        kernels().int8_embedding(ids.long().contiguous(), *table, width, out)
    return out


def add_and_norm(
    terms: list[Tensor], weight: Tensor | None, bias: Tensor | None, eps: float, centered: bool
) -> Tensor:
    first = terms[0]
    if first.dtype is not torch.float32 or not first.numel():
        return reference.add_and_norm(terms, weight, bias, eps, centered)
    out, terms = recycled_empty(*first.shape), [each.contiguous() for each in terms]
    kernels().add_and_norm(terms, first.shape[-1], centered, contiguous(weight), contiguous(bias), eps, out)
    return out
