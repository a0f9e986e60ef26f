"""Masked products on the C++ kernels, which they share with the sparse products."""

from typing import Any

import torch
from torch import Tensor

from ...runtime.extension import kernels
from ...runtime.op import contiguous, new_like
from ...runtime.plans import plan_for
from ..products import as_matrix, dense_product, new_output, without_terms
from ..sparse import strips
from ..sparse.costs import Kernel, Product, choose
from ..sparse.cpu import gather_values, scatter_values, tiles_of


def _build_bitmap(words: Tensor, extension: Any, rows: int, columns: int) -> Any:
    return extension.bitmap_of_mask(words.contiguous(), rows, columns)


def _build_indices(words: Tensor, bitmap: Any, rows: int) -> tuple[Tensor, Tensor]:
    crow, col = words.new_empty(rows + 1, dtype=torch.int64), words.new_empty(bitmap.nnz)
    kernels().bitmap_indices(bitmap, crow, col)
    return crow, col


def bitmap_of(words: Tensor, rows: int, columns: int) -> Any:
    return plan_for((words,), _build_bitmap, kernels(), rows, columns)


def indices_of(words: Tensor, bitmap: Any, rows: int) -> tuple[Tensor, Tensor]:
    """The mask's `crow` and `col`."""
    return plan_for((words,), _build_indices, bitmap, rows)


def apply_mask(dense: Tensor, words: Tensor, straight_through: bool) -> Tensor:
    out = new_like(dense)
    kernels().apply_mask(dense.contiguous(), words.contiguous(), out)
    return out


def masked_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, words: Tensor, transposed: bool, straight_through: bool
) -> Tensor:
    rows, columns = weight.shape
    extension = kernels()
    bitmap = bitmap_of(words, rows, columns)
    nnz = bitmap.nnz
    if not (nnz and x.numel()):
        return without_terms(new_output(x, columns if transposed else rows), bias)
    batch = x.numel() // x.shape[-1]
    product = Product.TRANSPOSED if transposed else Product.FORWARD
    kernel = choose(extension, product, x.dtype, batch, rows, columns, nnz, True)
    if kernel is Kernel.DENSE and nnz == rows * columns:
        return dense_product(x, weight, bias, transposed)

    out = new_output(x, columns if transposed else rows)
    x, weight, bias = x.contiguous(), weight.contiguous(), contiguous(bias)
    if kernel is Kernel.TILED:
        indices = indices_of(words, bitmap, rows)
        tiles, values = tiles_of(*indices, columns, transposed), gather_values(weight, *indices)
        extension.tiled_product(tiles, batch, x, values, bias, out, None, None)
    elif kernel is Kernel.BITMAP:
        extension.bitmap_product(bitmap, batch, x, weight, False, bias, transposed, out)
    else:
        strips.product(bitmap, x, weight, False, bias, transposed, out)
    return out


def masked_outer(a: Tensor, b: Tensor, words: Tensor) -> Tensor:
    rows, columns = a.shape[-1], b.shape[-1]
    extension = kernels()
    bitmap = bitmap_of(words, rows, columns)
    nnz = bitmap.nnz
    if not (nnz and a.numel()):
        return a.new_zeros(rows, columns)
    batch = a.numel() // rows
    kernel = choose(extension, Product.SAMPLED, a.dtype, batch, rows, columns, nnz, True)
    if kernel is Kernel.TILED:
        indices, values = indices_of(words, bitmap, rows), a.new_empty(nnz)
        tiles = tiles_of(*indices, columns, True)
        extension.tiled_product(tiles, batch, a.contiguous(), None, None, None, b.contiguous(), values)
        return scatter_values(values, *indices, columns)

    out = a.new_empty(rows, columns)
    if kernel is Kernel.BITMAP:
        extension.bitmap_outer(bitmap, batch, a.contiguous(), b.contiguous(), False, out)
    else:
        extension.prefer_huge_pages(out)
        torch.mm(as_matrix(a).T, as_matrix(b), out=out)
        if nnz < rows * columns:
            extension.apply_mask(out, words.contiguous(), out)
    return out
