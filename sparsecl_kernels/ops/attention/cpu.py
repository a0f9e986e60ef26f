"""Attention on the C++ kernels, which read heads in place from a projection's output."""

import torch
from torch import Tensor

from ...runtime.buffers import recycled_empty
from ...runtime.extension import int8_kernels
from . import reference


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, causal: bool, int16: bool
) -> Tensor:
    batch, heads, queries, width = query.shape
    _, key_heads, keys, value_width = value.shape
    if query.dtype is not torch.float32 or not batch * heads * queries * width * keys * value_width:
        return reference.attention(query, key, value, mask, scale, causal, int16)
    sizes = [batch, heads, key_heads, queries, keys, width, value_width]
    query, key, value = _memory(query, sizes), _memory(key, sizes), _memory(value, sizes)
    if mask is None:
        sizes += 0, 0, 0, 0
    else:
        mask = _memory(mask.expand(batch, heads, queries, keys), sizes)
    out = recycled_empty(batch, queries, heads, value_width)
    int8_kernels().attention(sizes, query, key, value, mask, scale, causal, int16, out)
    return out.transpose(1, 2)


def _memory(operand: Tensor, layouts: list[int]) -> Tensor:
    """The operand's whole storage, since a kernel takes contiguous tensors. Its layout joins `layouts`."""
    if operand.stride(3) != 1 and operand.shape[3] > 1:
        operand = operand.contiguous()
    layouts += operand.storage_offset(), *operand.stride()[:3]
    return operand.as_strided((operand.untyped_storage().nbytes() // operand.itemsize,), (1,), 0)
