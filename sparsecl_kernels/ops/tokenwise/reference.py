"""Lookups, sums and norms in plain PyTorch."""

from torch import Tensor
from torch.nn.functional import embedding

from ..int8.reference import normalize


def int8_embedding(ids: Tensor, values: Tensor, scales: Tensor, column_scales: Tensor | None) -> Tensor:
    rows = embedding(ids, values) * embedding(ids, scales[:, None])
    return rows if column_scales is None else rows * column_scales


def add_and_norm(
    terms: list[Tensor], weight: Tensor | None, bias: Tensor | None, eps: float, centered: bool
) -> Tensor:
    return normalize(sum(terms[1:], terms[0]), weight, bias, eps, centered).contiguous()
