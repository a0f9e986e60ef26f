"""The dense product on oneDNN, where that is quicker than torch's choice."""

from torch import Tensor

from ..winners.encoder import scores_of


def dense_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """oneDNN reads a transposed weight in place, but is very slow on other strides."""
    return scores_of(x, weight if weight.T.is_contiguous() else weight.contiguous(), bias)
