"""Sparse products on the C++ kernels. They find blocks in the indices, and need not be told of them."""

from typing import Any

from torch import Tensor, get_num_threads

from ...runtime.buffers import recycled_empty
from ...runtime.extension import Kernels, kernels
from ...runtime.op import contiguous, new_like
from ...runtime.plans import plan_for
from ..epilogue import finish_
from ..products import new_output, without_terms
from . import strips
from .costs import (
    BITMAP,
    BLOCKED,
    BOTH_GRADIENTS,
    DENSE,
    FORWARD,
    INDEXED,
    SAMPLED,
    TILED,
    TRANSPOSED,
    Kernel,
    linear,
)


def _build_tiles(
    crow: Tensor, col: Tensor, extension: Kernels, columns: int, transposed: bool, _: int
) -> Any:
    return extension.tiles_of_pattern(crow.contiguous(), col.contiguous(), columns, transposed)


def _build_bitmap(crow: Tensor, col: Tensor, extension: Kernels, columns: int) -> Any:
    return extension.bitmap_of_pattern(crow.contiguous(), col.contiguous(), columns)


def _tiles_of(crow: Tensor, col: Tensor, columns: int, transposed: bool) -> Any:
    return plan_for((crow, col), _build_tiles, kernels(), columns, transposed, get_num_threads())


def bitmap_of(crow: Tensor, col: Tensor, columns: int) -> Any:
    return plan_for((crow, col), _build_bitmap, kernels(), columns)


def compressed(bitmap: Any, dense: Tensor) -> Tensor:
    """The elements of a contiguous weight that `bitmap` keeps."""
    values = dense.new_empty(bitmap.nnz)
    kernels().compress_strip(bitmap, dense, 0, dense.shape[0], values)
    return values


def multiply(
    kernel: Kernel,
    crow: Tensor,
    col: Tensor,
    columns: int,
    batch: int,
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    out: Tensor,
) -> None:
    """`out = x @ W.T + bias` on the tiled or the indexed kernel."""
    operands = x, values, bias, out
    if kernel is TILED:
        kernels().tiled_product(_tiles_of(crow, col, columns, False), batch, *operands, None, None)
    else:
        kernels().indexed_product(crow.contiguous(), col.contiguous(), columns, batch, *operands)


def multiply_back(
    kernel: Kernel, crow: Tensor, col: Tensor, columns: int, batch: int, *operands: Tensor | None
) -> None:
    """The same for `sums = grad @ W + bias` and `dots = (grad.T @ x)[pattern]`, each if it is given.

    The operands are `grad, values, bias, sums, x, dots`.
    """
    if kernel is TILED:
        kernels().tiled_product(_tiles_of(crow, col, columns, True), batch, *operands)
    else:
        kernels().indexed_gradients(crow.contiguous(), col.contiguous(), columns, batch, *operands)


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
    rows, nnz, size = crow.numel() - 1, col.numel(), x.numel()
    width, product = (columns, TRANSPOSED) if transposed else (rows, FORWARD)
    if not (nnz and size):
        return without_terms(new_output(x, width), bias)
    extension, batch = kernels(), size // (rows if transposed else columns)
    x, values, bias = x.contiguous(), values.contiguous(), contiguous(bias)
    kernel = linear.choose(extension, get_num_threads(), x.dtype, product, batch, rows, columns, nnz, False)
    if kernel is DENSE:
        return strips.product(bitmap_of(crow, col, columns), x, values, True, bias, transposed, width)
    out = new_output(x, width)
    if kernel is BITMAP:
        bitmap = bitmap_of(crow, col, columns)
        extension.bitmap_product(bitmap, batch, x, values, col.contiguous(), bias, transposed, out)
    elif kernel is BLOCKED:
        extension.blocked_sparse_product(
            bitmap_of(crow, col, columns), batch, x, values, bias, transposed, out
        )
    elif transposed:
        multiply_back(kernel, crow, col, columns, batch, x, values, bias, out, None, None)
    else:
        multiply(kernel, crow, col, columns, batch, x, values, bias, out)
    return out


def finished_product(
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    crow: Tensor,
    col: Tensor,
    columns: int,
    residual: Tensor | None,
    activation: int,
) -> Tensor:
    """`sparse_product` and its epilogue. Only the tiled kernel applies that itself."""
    rows, nnz, batch = crow.numel() - 1, col.numel(), x.numel() // max(columns, 1)
    call = kernels(), get_num_threads(), x.dtype, FORWARD, batch, rows, columns, nnz, False
    if not (nnz and batch) or linear.choose(*call) is not TILED:
        return finish_(sparse_product(x, values, bias, crow, col, columns, 1, 1, False), residual, activation)
    out = recycled_empty(*x.shape[:-1], rows, dtype=x.dtype)
    operands = x.contiguous(), values.contiguous(), contiguous(bias), contiguous(residual)
    kernels().tiled_linear(_tiles_of(crow, col, columns, False), batch, *operands, activation, out)
    return out


def sampled_product(
    a: Tensor, b: Tensor, crow: Tensor, col: Tensor, block_rows: int, block_columns: int
) -> Tensor:
    rows, columns, nnz = a.shape[-1], b.shape[-1], col.numel()
    out = a.new_empty(nnz)
    if not (nnz and a.numel()):
        return out.zero_()
    extension, batch = kernels(), a.numel() // rows
    a, b = a.contiguous(), b.contiguous()
    kernel = linear.choose(extension, get_num_threads(), a.dtype, SAMPLED, batch, rows, columns, nnz, False)
    if kernel is BITMAP:
        extension.bitmap_outer(bitmap_of(crow, col, columns), batch, a, b, True, out)
    elif kernel is BLOCKED:
        extension.blocked_sampled_product(bitmap_of(crow, col, columns), batch, a, b, out)
    elif kernel is DENSE:
        strips.sampled(bitmap_of(crow, col, columns), a, b, out)
    else:
        multiply_back(kernel, crow, col, columns, batch, a, None, None, None, b, out)
    return out


def sparse_product_backward(
    grad: Tensor, x: Tensor, values: Tensor, crow: Tensor, col: Tensor, block_rows: int, block_columns: int
) -> tuple[Tensor, Tensor]:
    rows, columns, nnz = crow.numel() - 1, x.shape[-1], col.numel()
    grad, batch = grad.contiguous(), x.numel() // max(columns, 1)
    call = kernels(), get_num_threads(), x.dtype, BOTH_GRADIENTS, batch, rows, columns, nnz, False
    kernel = linear.choose(*call) if nnz and batch else DENSE
    if kernel is not TILED and kernel is not INDEXED:
        return (
            sparse_product(grad, values, None, crow, col, columns, block_rows, block_columns, True),
            sampled_product(grad, x, crow, col, block_rows, block_columns),
        )
    x, values = x.contiguous(), values.contiguous()
    grad_x, grad_values = new_like(x), new_like(values)
    multiply_back(kernel, crow, col, columns, batch, grad, values, None, grad_x, x, grad_values)
    return grad_x, grad_values


def scatter_values(values: Tensor, crow: Tensor, col: Tensor, columns: int) -> Tensor:
    dense = values.new_empty(crow.numel() - 1, columns)
    kernels().scatter_values(crow.contiguous(), col.contiguous(), columns, values.contiguous(), dense)
    return dense


def gather_values(dense: Tensor, crow: Tensor, col: Tensor) -> Tensor:
    values = dense.new_empty(col.numel())
    kernels().gather_values(crow.contiguous(), col.contiguous(), dense.shape[1], dense.contiguous(), values)
    return values
