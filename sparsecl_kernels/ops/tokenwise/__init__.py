"""The steps around a transformer's products that treat each token alone, for inference."""

from typing import Any

import torch
from torch import Tensor

from ...formats.int8_weight import Int8Weight
from ...runtime.checks import check_device, check_tensor
from ...runtime.op import Op


def int8_embedding(ids: Tensor, table: Int8Weight) -> Tensor:
    """The rows `ids`, integer `(...)`, of a `table` with no pattern, as float32 `(..., width)`.

    >>> int8_embedding(torch.tensor([[2, 0]]), Int8Weight.from_float(torch.randn(3, 8))).shape
    torch.Size([1, 2, 8])
    """
    check_tensor("ids", ids)
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"ids must be int32 or int64; got {ids.dtype}")
    check_device("ids", ids, "the table", table.values)
    return _embedding(ids, table.values, table.scales, table.input_scales)


_embedding = Op(
    __name__,
    "int8_embedding(Tensor ids, Tensor values, Tensor scales, Tensor? column_scales) -> Tensor",
    lambda ids, values, scales, _: scales.new_empty(*ids.shape, values.shape[1]),
)


def _fake_norm(terms: list[Tensor], *_: Any) -> Tensor:
    return terms[0].new_empty(terms[0].shape)


# The layer norm, or the RMS norm, of a sum. The first term has the result's shape. Each other has that shape
# too, but for leading dimensions that are 1 or absent.
add_and_norm = Op(
    __name__,
    "add_and_norm(Tensor[] terms, Tensor? weight, Tensor? bias, float eps, bool centered) -> Tensor",
    _fake_norm,
)
