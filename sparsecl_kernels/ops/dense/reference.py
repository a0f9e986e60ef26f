"""The dense product, as torch makes it."""

from torch import Tensor

from ..products import dense_product


def dense_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return dense_product(x, weight, bias, False)
