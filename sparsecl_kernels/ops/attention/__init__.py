"""Scaled dot-product attention, for inference."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.backend import backend_module
from ...runtime.checks import check_device, check_floating, check_tensor
from ...runtime.op import Op
from . import cpu


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    int16: bool = False,
) -> Tensor:
    """torch's `scaled_dot_product_attention`, with no dropout and no gradient.

    Operands are `(batch, heads, tokens, width)`, and several heads of `query` may share one of `key` and
    `value`. `mask` broadcasts to `(batch, heads, queries, keys)`: True keeps a key, and a float is added to
    its score. A query with no key gets zeros. `int16` lets the CPU round each token to 11 bits or more, for
    twice the products an instruction. The result's heads lie side by side in memory.

    >>> x = torch.randn(2, 4, 10, 16)
    >>> attention(x, x, x, causal=True).transpose(1, 2).is_contiguous()
    True
    """
    for name, operand in ("query", query), ("key", key), ("value", value):
        check_floating(name, operand)
        check_device(name, operand, "query", query)
        if operand.dim() != 4:
            raise ValueError(f"{name} must be (batch, heads, tokens, width); got {tuple(operand.shape)}")
        if operand.dtype is not query.dtype:
            raise TypeError(f"{name} must have query's dtype, {query.dtype}; got {operand.dtype}")
    batch, heads, queries, width = query.shape
    _, key_heads, keys, _ = key.shape
    agree = key.shape == (batch, key_heads, keys, width) and value.shape[:3] == key.shape[:3]
    if not (agree and key_heads and heads % key_heads == 0):
        shapes = ", ".join(str(tuple(each.shape)) for each in (query, key, value))
        raise ValueError(f"query, key and value must agree in batch, heads, keys and width; got {shapes}")
    if mask is not None:
        _check_mask(mask, query, (batch, heads, queries, keys))
    scale = 1 / math.sqrt(max(width, 1)) if scale is None else float(scale)
    return unchecked_attention(query, key, value, mask, scale, bool(causal), bool(int16))


class Columns(NamedTuple):
    """Where some heads lie side by side in a `(batch, tokens, features)` tensor."""

    start: int
    heads: int
    width: int

    def of(self, source: Tensor) -> Tensor:
        """`(batch, heads, tokens, width)`."""
        columns = source.narrow(2, self.start, self.heads * self.width)
        return columns.unflatten(2, (self.heads, self.width)).transpose(1, 2)


def attention_on_columns(
    columns: Sequence[Columns], scale: float, causal: bool, int16: bool
) -> Callable[..., Tensor]:
    """Attention as a function of the three tensors that hold `columns`, and a mask, for eager calls.

    It gives `(batch, queries, heads * width)`. On a short sentence, views cost more than the kernel does.
    """

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        sources = query, key, value
        if backend_module(query) == "cpu" and query.dtype is torch.float32 and query.numel() and key.numel():
            return cpu.attention_on_columns(sources, columns, mask, scale, causal, int16)
        operands = map(Columns.of, columns, sources)
        return unchecked_attention(*operands, mask, scale, causal, int16).transpose(1, 2).flatten(2)

    return attend


def _check_mask(mask: Tensor, query: Tensor, shape: tuple[int, ...]) -> None:
    check_tensor("mask", mask)
    check_device("mask", mask, "query", query)
    if mask.dtype not in (torch.bool, query.dtype):
        raise TypeError(f"mask must be bool or {query.dtype}; got {mask.dtype}")
    sizes = zip(reversed(mask.shape), reversed(shape), strict=False)
    if mask.dim() > 4 or any(size not in (1, full) for size, full in sizes):
        raise ValueError(f"mask must broadcast to {shape}; got {tuple(mask.shape)}")


def _fake(query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
    batch, heads, queries, _width = query.shape
    return query.new_empty(batch, queries, heads, value.shape[3]).transpose(1, 2)


unchecked_attention = Op(
    __name__,
    "attention(Tensor query, Tensor key, Tensor value, Tensor? mask, float scale, bool causal, bool int16) "
    "-> Tensor",
    _fake,
)
