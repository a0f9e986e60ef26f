"""The product for inference, which may keep the weight in whichever form is fastest."""

import torch
from torch import Tensor

from ....runtime.gpu.graphs import is_capturing, keep_for_graph
from ....runtime.gpu.plans import device_plan
from ...products import as_matrix, dense_product
from .. import sparse_product
from . import blocks, dense, problem_of, routes, two_four
from .matrix import Matrix


def _dense(_: Tensor, values: Tensor, col: Tensor, crow: Tensor, columns: int) -> Tensor:
    return dense.scatter(values.contiguous(), Matrix(crow, col, columns))


def _compressed(_: Tensor, values: Tensor, col: Tensor, crow: Tensor, columns: int) -> tuple[Tensor, ...]:
    """Empty unless the pattern is 2:4. It waits to know, so that a graph that is captured next has it."""
    matrix = Matrix(crow, col, columns)
    if is_capturing(col) or not two_four.has_cusparselt(col) or two_four.fullest_groups(matrix)[0] > 2:
        return ()
    return (two_four.compress(values.contiguous(), matrix, False),)


class FrozenProduct:
    """`sparse_product` of an input. A form is made when a batch first needs it, and is freed with this."""

    def __init__(
        self, values: Tensor, bias: Tensor | None, crow: Tensor, col: Tensor, columns: int, *block: int
    ) -> None:
        self._operands = values, bias, crow, col, columns, *block, False
        self._sources = torch.empty(1, device=col.device), values, col, crow  # plans hang on the first
        self._bias, self._matrix = bias, Matrix(crow, col, columns)
        self._tile = blocks.tile_of(block[0], block[1], values.element_size())
        self._has_run = False

    def __call__(self, x: Tensor) -> Tensor:
        matrix, flat, capturing = self._matrix, as_matrix(x), is_capturing(x)
        if not (matrix.nnz and x.numel()):
            return sparse_product(x, *self._operands)
        problem = problem_of(flat, matrix.rows, matrix.nnz, self._tile)
        suits = routes.suits_two_four(problem)
        compressed = device_plan(self._sources, _compressed, matrix.columns) if suits else ()
        # The first call takes the route that a graph would, since a library cannot start up inside one.
        route = routes.frozen_route(problem, bool(compressed), capturing or not self._has_run)
        self._has_run = True
        if route == "sparse":
            return sparse_product(x, *self._operands)
        if capturing:
            keep_for_graph(self._bias)
        if route == "two_four":
            return two_four.multiply(x, compressed[0], self._bias)
        return dense_product(x, device_plan(self._sources, _dense, matrix.columns), self._bias, False)
