"""Attention on the C++ kernels, which read heads in place from a projection's output."""

from collections.abc import Sequence
from typing import Any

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
    memories = [_memory(each, sizes) for each in (query, key, value)]
    out = _launch(sizes, memories, mask, scale, causal, int16)
    return out.view(batch, queries, heads, value_width).transpose(1, 2)


def attention_on_columns(
    sources: Sequence[Tensor], columns: Sequence[tuple[int, int, int]], mask: Tensor | None, *options: Any
) -> Tensor:
    (_, heads, width), (_, key_heads, _), (_, _, value_width) = columns
    batch, queries, _ = sources[0].shape
    sizes = [batch, heads, key_heads, queries, sources[1].shape[1], width, value_width]
    for source, (start, _, head_stride) in zip(sources, columns, strict=True):
        _, tokens, features = source.shape
        sizes += start, tokens * features, head_stride, features
    return _launch(sizes, sources, mask, *options)


def _launch(sizes: list[int], memories: Sequence[Tensor], mask: Tensor | None, *options: Any) -> Tensor:
    batch, heads, _, queries, keys, _, value_width = sizes[:7]
    if mask is None:
        sizes += 0, 0, 0, 0
    elif mask.shape == (batch, 1, queries, keys) and mask.is_contiguous():  # the usual one needs no view
        sizes += 0, queries * keys, 0, keys
    else:
        mask = _memory(mask.expand(batch, heads, queries, keys), sizes)
    out = recycled_empty(batch, queries, heads * value_width)
    (query, key, value), (scale, causal, int16) = memories, options
    int8_kernels().attention(sizes, query, key, value, mask, scale, causal, int16, out)
    return out


def _memory(operand: Tensor, layouts: list[int]) -> Tensor:
    """The operand's whole storage, since a kernel takes contiguous tensors. Its layout joins `layouts`."""
    if operand.stride(3) != 1 and operand.shape[3] > 1:
        operand = operand.contiguous()
    layouts += int(operand.storage_offset()), *operand.stride()[:3]
    return operand.as_strided((operand.untyped_storage().nbytes() // operand.itemsize,), (1,), 0)
