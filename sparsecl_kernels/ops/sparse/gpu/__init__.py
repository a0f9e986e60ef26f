"""Sparse products in Triton. Each call takes the route that `routes` expects to be fastest."""

from torch import Tensor

from ....runtime.gpu.cards import card_of
from ....runtime.gpu.costs import precision_of
from ....runtime.op import contiguous
from ...products import as_matrix, dense_outer, dense_product, new_output, without_terms
from . import blocks, dense, routes, row_groups, row_tiles, sddmm, shared_tiles, spmv, two_four
from .matrix import Matrix

_BY_ROWS = {"spmv": spmv.spmv, "row_groups": row_groups.spmm, "row_tiles": row_tiles.spmm}


def problem_of(x: Tensor, outputs: int, nnz: int, tile: tuple[int, int]) -> routes.Problem:
    card, (batch, inputs) = card_of(x.get_device()), x.shape
    return routes.Problem(card, batch, inputs, outputs, nnz, tile, precision_of(x.dtype))


def _is_open(route: str, x: Tensor, matrix: Matrix, transposed: bool) -> bool:
    """What the sizes alone cannot tell."""
    if route == "row_groups":
        return row_groups.takes(x.shape[0])
    if route == "shared_tiles":
        return shared_tiles.loads(x, matrix, transposed)
    return route != "two_four" or two_four.is_two_four(matrix, transposed)


def sparse_product(
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    crow: Tensor,
    col: Tensor,
    columns: int,
    block_rows: int,
    block_columns: int,
    transposed: bool,
) -> Tensor:
    matrix, values, bias = Matrix(crow, col, columns), values.contiguous(), contiguous(bias)
    outputs = columns if transposed else matrix.rows
    if not (matrix.nnz and x.numel() and outputs):
        return without_terms(new_output(x, outputs), bias)

    flat, tile = as_matrix(x), blocks.tile_of(block_rows, block_columns, x.element_size())
    ranked = routes.spmm_routes(problem_of(flat, outputs, matrix.nnz, tile), transposed)
    route = next(each for each in ranked if _is_open(each, flat, matrix, transposed))
    if route == "two_four":
        return two_four.multiply(x, two_four.compress(values, matrix, transposed), bias)
    if route == "dense":
        full = matrix.nnz == matrix.rows * columns
        return dense_product(
            x, values.view(-1, columns) if full else dense.scatter(values, matrix), bias, transposed
        )
    out = new_output(x, outputs)
    if route == "blocks":
        blocks.spmm(as_matrix(out), flat, values, bias, matrix, tile, transposed)
    elif route == "shared_tiles":
        shared_tiles.spmm(out, flat, values, bias, matrix, transposed)
    else:
        _BY_ROWS[route](as_matrix(out), flat, values, bias, matrix.transposed() if transposed else matrix)
    return out


def sampled_product(
    a: Tensor, b: Tensor, crow: Tensor, col: Tensor, block_rows: int, block_columns: int
) -> Tensor:
    a, b = as_matrix(a), as_matrix(b)
    matrix, tile = Matrix(crow, col, b.shape[1]), blocks.tile_of(block_rows, block_columns, a.element_size())
    if not (matrix.nnz and a.numel() and b.numel()):
        return a.new_zeros(matrix.nnz)
    route = routes.sddmm_route(problem_of(b, matrix.rows, matrix.nnz, tile))
    out = a.new_empty(matrix.nnz)
    if route == "dense":
        dense.gather(out, dense_outer(a, b), matrix)
    elif route == "blocks":
        blocks.sddmm(out, a, b, matrix, tile)
    else:
        sddmm.sddmm(out, a, b, matrix)
    return out


def sparse_product_backward(
    grad: Tensor, x: Tensor, values: Tensor, crow: Tensor, col: Tensor, *block: int
) -> tuple[Tensor, Tensor]:
    grad, (block_rows, block_columns) = grad.contiguous(), block
    grad_x = sparse_product(grad, values, None, crow, col, x.shape[-1], block_rows, block_columns, True)
    return grad_x, sampled_product(grad, x, crow, col, block_rows, block_columns)


def scatter_values(values: Tensor, crow: Tensor, col: Tensor, columns: int) -> Tensor:
    return dense.scatter(values.contiguous(), Matrix(crow, col, columns))


def gather_values(matrix: Tensor, crow: Tensor, col: Tensor) -> Tensor:
    out = matrix.new_empty(col.shape)
    dense.gather(out, matrix, Matrix(crow, col, matrix.shape[1]))
    return out
