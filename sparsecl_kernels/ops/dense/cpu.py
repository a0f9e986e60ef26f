"""The dense product on oneDNN, where that is quicker than torch's choice."""

from torch import Tensor

from .libraries import library_linear


def dense_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """oneDNN reads a transposed weight in place, but is very slow on other strides."""
    return library_linear(x, weight if weight.T.is_contiguous() else weight.contiguous(), bias)
