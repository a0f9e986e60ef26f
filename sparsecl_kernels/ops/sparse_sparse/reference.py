"""`Winners` times a sparse weight, through a dense table of it. Each step runs on its own back end."""

from torch import Tensor

from ..sparse import gather_values, scatter_values
from ..winners import winners_dots, winners_outer, winners_product


def fanout_product(
    active: Tensor,
    indices: Tensor,
    values: Tensor,
    crow: Tensor,
    col: Tensor,
    bias: Tensor | None,
    columns: int,
) -> Tensor:
    return winners_product(active, indices, scatter_values(values, crow, col, columns), bias, False)


def fanout_product_backward(
    grad: Tensor, active: Tensor, indices: Tensor, values: Tensor, crow: Tensor, col: Tensor
) -> tuple[Tensor, Tensor]:
    grad_active = winners_dots(grad, indices, scatter_values(values, crow, col, grad.shape[-1]))
    return grad_active, gather_values(winners_outer(active, indices, grad, crow.shape[0] - 1), crow, col)
