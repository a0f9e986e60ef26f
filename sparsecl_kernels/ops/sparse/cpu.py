"""Sparse products on the C++ kernels. They find blocks in the indices, and need not be told of them."""

from typing import Any

import torch
from torch import Tensor

from ...runtime.extension import kernels
from ...runtime.op import contiguous, new_like
from ...runtime.plans import plan_for
from ..products import new_output, without_terms
from . import strips
from .costs import Kernel, Product, choose


def _build_tiles(crow: Tensor, col: Tensor, extension: Any, columns: int, transposed: bool, _: int) -> Any:
    return extension.Tiles(crow.contiguous(), col.contiguous(), columns, transposed)


def _build_bitmap(crow: Tensor, col: Tensor, extension: Any, columns: int) -> Any:
    return extension.bitmap_of_pattern(crow.contiguous(), col.contiguous(), columns)


def tiles_of(crow: Tensor, col: Tensor, columns: int, transposed: bool) -> Any:
    return plan_for((crow, col), _build_tiles, kernels(), columns, transposed, torch.get_num_threads())


def _bitmap_of(crow: Tensor, col: Tensor, columns: int) -> Any:
    return plan_for((crow, col), _build_bitmap, kernels(), columns)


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
    out = new_output(x, columns if transposed else rows)
    if not (nnz and size):
        return without_terms(out, bias)
    extension, batch = kernels(), size // x.shape[-1]
    x, values, bias = x.contiguous(), values.contiguous(), contiguous(bias)
    product = Product.TRANSPOSED if transposed else Product.FORWARD
    kernel = choose(extension, product, x.dtype, batch, rows, columns, nnz)
    if kernel is Kernel.TILED:
        tiles = tiles_of(crow, col, columns, transposed)
        extension.tiled_product(tiles, batch, x, values, bias, out, None, None)
    elif kernel is Kernel.INDEXED:
        extension.indexed_product(crow.contiguous(), col.contiguous(), columns, x, values, bias, out)
    elif kernel is Kernel.BITMAP:
        extension.bitmap_product(
            _bitmap_of(crow, col, columns), batch, x, values, True, bias, transposed, out
        )
    else:
        strips.product(_bitmap_of(crow, col, columns), x, values, True, bias, transposed, out)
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
    kernel = choose(extension, Product.SAMPLED, a.dtype, batch, rows, columns, nnz)
    if kernel is Kernel.TILED:
        extension.tiled_product(tiles_of(crow, col, columns, True), batch, a, None, None, None, b, out)
    elif kernel is Kernel.BITMAP:
        extension.bitmap_outer(_bitmap_of(crow, col, columns), batch, a, b, True, out)
    else:
        strips.sampled(_bitmap_of(crow, col, columns), a, b, out)
    return out


def sparse_product_backward(
    grad: Tensor, x: Tensor, values: Tensor, crow: Tensor, col: Tensor, block_rows: int, block_columns: int
) -> tuple[Tensor, Tensor]:
    rows, columns, nnz = grad.shape[-1], x.shape[-1], col.numel()
    extension, batch = kernels(), x.numel() // max(columns, 1)
    grad = grad.contiguous()
    if (
        nnz
        and batch
        and choose(extension, Product.BOTH_GRADIENTS, x.dtype, batch, rows, columns, nnz) is Kernel.TILED
    ):
        grad_x, grad_values = new_like(x), new_like(values)
        tiles = tiles_of(crow, col, columns, True)
        extension.tiled_product(
            tiles, batch, grad, values.contiguous(), None, grad_x, x.contiguous(), grad_values
        )
        return grad_x, grad_values
    return (
        sparse_product(grad, values, None, crow, col, columns, block_rows, block_columns, True),
        sampled_product(grad, x, crow, col, block_rows, block_columns),
    )


def scatter_values(values: Tensor, crow: Tensor, col: Tensor, columns: int) -> Tensor:
    dense = values.new_empty(crow.numel() - 1, columns)
    kernels().scatter_values(crow.contiguous(), col.contiguous(), columns, values.contiguous(), dense)
    return dense


def gather_values(dense: Tensor, crow: Tensor, col: Tensor) -> Tensor:
    values = dense.new_empty(col.numel())
    kernels().gather_values(crow.contiguous(), col.contiguous(), dense.shape[1], dense.contiguous(), values)
    return values
