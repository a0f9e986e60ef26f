"""The products that a back end may leave to torch, after making the dense weight with its own kernels."""

from torch import Tensor

from .. import supermask as ops
from ..dense.cpu import dense_linear
from ..products import as_matrix


def product(x: Tensor, weight: Tensor, transposed: bool) -> Tensor:
    out = dense_linear(as_matrix(x), weight.T if transposed else weight, None)
    # A view could not be written to in place once autograd has returned it.
    return out if x.dim() == 2 else out.resize_(*x.shape[:-1], out.shape[1])


def signed_transposed(x: Tensor, words: Tensor, negative: Tensor, inputs: int, scale: float) -> Tensor:
    outputs = x.shape[-1]
    weight = ops._signed_weight(x.detach(), words, negative, outputs * inputs, scale)
    return product(x, weight.view(outputs, inputs), True)


def scored_product(
    x: Tensor, weight: Tensor, scores: Tensor, words: Tensor | None, threshold: float, transposed: bool
) -> Tensor:
    return product(x, ops._supermask(weight, scores, words, threshold), transposed)


def score_gradient(a: Tensor, b: Tensor, weight: Tensor) -> Tensor:
    return product(as_matrix(a).T, as_matrix(b), True).mul_(weight)
