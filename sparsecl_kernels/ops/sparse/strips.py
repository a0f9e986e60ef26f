"""Dense products for weights that are too full for the sparse kernels, a strip at a time.

A strip is rebuilt and used while it is still in cache. Strips divide the outputs, so no sum is rounded twice.
"""

from collections.abc import Iterator
from itertools import chain
from math import ceil
from typing import Any

from torch import Tensor

from ...runtime.bits import word_count
from ...runtime.extension import kernels
from ..dense.libraries import row_major
from ..dense.quickest import quickest_outer, quickest_product
from ..products import as_matrix, new_output

_STRIP_BYTES = 8 << 20
_ALIGNMENT = 64  # a bitmap's word


def _strip_size(count: int, across: int, itemsize: int, batch: int) -> int:
    """How many of `count` lines, each `across` long, go in a strip."""
    # Torch packs the samples again for every strip, which is only cheap if they are the smaller operand.
    most = max(_STRIP_BYTES // (across * itemsize), 4 * batch, 4 * _ALIGNMENT)
    return min(count, ceil(count / ceil(count / most) / _ALIGNMENT) * _ALIGNMENT)


def _rebuilt(bitmap: Any, weight: Tensor, packed: bool, rows: range, columns: range) -> Tensor:
    strip = weight.new_empty(len(rows), len(columns))
    kernels().expand_strip(bitmap, weight, packed, rows.start, len(rows), columns.start, len(columns), strip)
    return strip


def product(
    bitmap: Any, x: Tensor, weight: Tensor, packed: bool, bias: Tensor | None, transposed: bool, width: int
) -> Tensor:
    inputs, outputs = range(x.shape[-1]), range(width)

    def strip_product(mine: slice) -> Tensor:
        sides = (inputs, outputs[mine]) if transposed else (outputs[mine], inputs)
        strip = _rebuilt(bitmap, weight, packed, *sides)
        return quickest_product(x, strip, None if bias is None else bias[mine], transposed)

    if bitmap.nnz == len(inputs) * width:
        return quickest_product(x, weight.view(len(inputs) if transposed else width, -1), bias, transposed)
    step = _strip_size(width, len(inputs), x.itemsize, x.numel() // len(inputs))
    if step == width:
        return strip_product(slice(None))
    out = new_output(x, width)
    for start in outputs[::step]:
        out[..., start : start + step] = strip_product(slice(start, start + step))
    return out


def _outer_strips(a: Tensor, b: Tensor) -> Iterator[tuple[int, Tensor]]:
    """The strips of `a.T @ b`, each after the number of its first row."""
    rows = a.shape[-1]
    step = _strip_size(rows, b.shape[-1], a.itemsize, a.numel() // rows)
    if step == rows:
        yield 0, quickest_outer(a, b)
        return
    left, right = row_major(as_matrix(a).T), as_matrix(b)
    for start in range(0, rows, step):
        yield start, quickest_product(left[start : start + step], right, None, True)


def sampled(bitmap: Any, a: Tensor, b: Tensor, values: Tensor) -> None:
    for start, strip in _outer_strips(a, b):
        kernels().compress_strip(bitmap, strip, start, len(strip), values)


def masked_outer(a: Tensor, b: Tensor, words: Tensor) -> Tensor:
    rows, columns = a.shape[-1], b.shape[-1]
    strips = _outer_strips(a, b)
    _, first = next(strips)
    if len(first) == rows:
        kernels().apply_mask(first, words, first)
        return first
    out = a.new_empty(rows, columns)
    kernels().prefer_huge_pages(out)
    for start, strip in chain([(0, first)], strips):
        end = start + len(strip)
        kernels().apply_mask(
            strip, words[word_count(start * columns) : word_count(end * columns)], out[start:end]
        )
    return out
