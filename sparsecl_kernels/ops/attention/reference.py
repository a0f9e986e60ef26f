"""Attention on torch's own kernel."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, causal: bool, int16: bool
) -> Tensor:
    batch, heads, queries, _ = query.shape
    keys = key.shape[2]
    if mask is not None:
        mask = mask.expand(batch, heads, queries, keys)
    if mask is not None and causal:  # torch takes one or the other
        later = mask.new_ones(queries, keys, dtype=torch.bool).triu(1)
        mask, causal = mask.masked_fill(later, False if mask.dtype is torch.bool else -torch.inf), False
    with torch.autocast(query.device.type, enabled=False):
        out = scaled_dot_product_attention(
            query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=key.shape[1] != heads
        )
    return query.new_empty(batch, queries, heads, value.shape[3]).transpose(1, 2).copy_(out)
