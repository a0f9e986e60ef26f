"""Masked products on the C++ kernels, which they share with the sparse products."""

from typing import Any

import torch
from torch import Tensor, get_num_threads

from ...runtime.extension import Kernels, kernels
from ...runtime.op import contiguous, new_like
from ...runtime.plans import plan_for
from ..dense.blocked import blocked_outer, blocked_product
from ..dense.quickest import quickest_outer
from ..products import new_output, without_terms
from ..sparse import strips
from ..sparse.costs import BITMAP, BLOCKED, DENSE, FORWARD, SAMPLED, TRANSPOSED, linear
from ..sparse.cpu import compressed, multiply, multiply_back

_THIN = 0.1  # the density below which indices are quicker to follow than bits


def _build_bitmap(words: Tensor, extension: Kernels, rows: int, columns: int) -> Any:
    return extension.bitmap_of_mask(words.contiguous(), rows, columns)


def _build_indices(words: Tensor, bitmap: Any, rows: int) -> tuple[Tensor, Tensor]:
    crow, col = words.new_empty(rows + 1, dtype=torch.int64), words.new_empty(bitmap.nnz)
    kernels().bitmap_indices(bitmap, crow, col)
    return crow, col


def bitmap_of(words: Tensor, rows: int, columns: int) -> Any:
    return plan_for((words,), _build_bitmap, kernels(), rows, columns)


class Entries:
    """A mask as a pattern, for the kernels that take one."""

    def __init__(self, words: Tensor, bitmap: Any, rows: int, columns: int) -> None:
        self.bitmap, self.rows, self.columns = bitmap, rows, columns
        self.indices: tuple[Tensor, Tensor] = plan_for((words,), _build_indices, bitmap, rows)
        self._by_index = bitmap.nnz < _THIN * rows * columns

    def gather(self, weight: Tensor) -> Tensor:
        """The kept elements of a contiguous weight."""
        if not self._by_index:
            return compressed(self.bitmap, weight)
        values = weight.new_empty(self.bitmap.nnz)
        kernels().gather_values(*self.indices, self.columns, weight, values)
        return values

    def scatter(self, values: Tensor, out: Tensor) -> Tensor:
        """The way back, with zeros between."""
        if self._by_index:
            kernels().scatter_values(*self.indices, self.columns, values, out)
        else:
            kernels().expand_strip(self.bitmap, values, True, 0, self.rows, 0, self.columns, out)
        return out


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
    width, product = (columns, TRANSPOSED) if transposed else (rows, FORWARD)
    if not (nnz and x.numel()):
        return without_terms(new_output(x, width), bias)
    batch = x.numel() // x.shape[-1]
    kernel = linear.choose(extension, get_num_threads(), x.dtype, product, batch, rows, columns, nnz, True)
    if kernel is BLOCKED:
        return blocked_product(x, weight, bias, transposed, words)
    x, weight, bias = x.contiguous(), weight.contiguous(), contiguous(bias)
    if kernel is DENSE:
        return strips.product(bitmap, x, weight, False, bias, transposed, width)
    out = new_output(x, width)
    if kernel is BITMAP:
        extension.bitmap_product(bitmap, batch, x, weight, None, bias, transposed, out)
    else:
        entries = Entries(words, bitmap, rows, columns)
        arguments = kernel, *entries.indices, columns, batch, x, entries.gather(weight), bias, out
        if transposed:
            multiply_back(*arguments, None, None)
        else:
            multiply(*arguments)
    return out


def masked_outer(a: Tensor, b: Tensor, words: Tensor) -> Tensor:
    rows, columns = a.shape[-1], b.shape[-1]
    extension = kernels()
    bitmap = bitmap_of(words, rows, columns)
    nnz = bitmap.nnz
    if not (nnz and a.numel()):
        return a.new_zeros(rows, columns)
    batch = a.numel() // rows
    kernel = linear.choose(extension, get_num_threads(), a.dtype, SAMPLED, batch, rows, columns, nnz, True)
    if kernel is BLOCKED:
        return blocked_outer(a, b, words)
    if kernel is DENSE:
        return (
            quickest_outer(a, b) if nnz == rows * columns else strips.masked_outer(a, b, words.contiguous())
        )
    out = a.new_empty(rows, columns)
    if kernel is BITMAP:
        extension.bitmap_outer(bitmap, batch, a.contiguous(), b.contiguous(), False, out)
    else:
        entries, values = Entries(words, bitmap, rows, columns), a.new_empty(nnz)
        operands = a.contiguous(), None, None, None, b.contiguous(), values
        multiply_back(kernel, *entries.indices, columns, batch, *operands)
        entries.scatter(values, out)
    return out
