"""Products with sparse activations in plain PyTorch. Sums are float32 or wider, and rounded once."""

from torch import Tensor

from ...formats.winners import bounded_indices, spoiled
from ...runtime.precision import widened
from ..products import as_matrix
from .encoder import topk_product as topk_product


def winners_product(
    values: Tensor, indices: Tensor, weight: Tensor, bias: Tensor | None, sparse_grad: bool
) -> Tensor:
    indices, stray = bounded_indices(indices, weight.shape[0])
    factors = widened(spoiled(values, stray))
    out = factors.new_zeros(*values.shape[:-1], weight.shape[1])
    for factor, unit in zip(factors.unbind(-1), indices.unbind(-1), strict=True):
        out += factor[..., None] * weight[unit]
    return (out if bias is None else out + bias).to(values.dtype)


def winners_dots(a: Tensor, indices: Tensor, weight: Tensor) -> Tensor:
    indices, stray = bounded_indices(indices, weight.shape[0])
    out = a.new_empty(indices.shape)
    for place, unit in enumerate(indices.unbind(-1)):
        out[..., place] = (widened(a) * weight[unit]).sum(-1)
    return spoiled(out, stray)


def winners_outer(values: Tensor, indices: Tensor, a: Tensor, units: int) -> Tensor:
    indices, stray = bounded_indices(indices, units)
    factors = as_matrix(widened(spoiled(values, stray)))
    out = factors.new_zeros(units, a.shape[-1])
    for factor, unit in zip(factors.T, as_matrix(indices).T, strict=True):
        out.index_add_(0, unit, factor[:, None] * as_matrix(a))
    return out.to(values.dtype)
