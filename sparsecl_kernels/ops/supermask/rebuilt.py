"""The products that a back end may leave to torch, after making the dense weight with its own kernels."""

from torch import Tensor

from .. import supermask as ops
from ..dense.quickest import quickest_outer, quickest_product


def signed_transposed(x: Tensor, words: Tensor, negative: Tensor, inputs: int, scale: float) -> Tensor:
    outputs = x.shape[-1]
    weight = ops._signed_weight(x.detach(), words, negative, outputs * inputs, scale)
    return quickest_product(x, weight.view(outputs, inputs), None, True)


def scored_product(
    x: Tensor, weight: Tensor, scores: Tensor, words: Tensor | None, threshold: float, transposed: bool
) -> Tensor:
    return quickest_product(x, ops._supermask(weight, scores, words, threshold), None, transposed)


def score_gradient(a: Tensor, b: Tensor, weight: Tensor) -> Tensor:
    return quickest_outer(a, b).mul_(weight)
