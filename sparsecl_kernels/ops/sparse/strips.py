"""Dense products for weights that are too full for the sparse kernels, a strip at a time.

A strip is rebuilt and used while it is still in cache. Strips divide the outputs, so no sum is rounded twice.
"""

from math import ceil
from typing import Any

from torch import Tensor

from ...runtime.extension import kernels
from ..products import dense_outer, dense_product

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
    bitmap: Any, x: Tensor, weight: Tensor, packed: bool, bias: Tensor | None, transposed: bool, out: Tensor
) -> None:
    inputs, outputs = range(x.shape[-1]), range(out.shape[-1])
    if bitmap.nnz == len(inputs) * len(outputs):
        dense_product(x, weight.view(len(inputs if transposed else outputs), -1), bias, transposed, out)
        return
    step = _strip_size(len(outputs), len(inputs), x.itemsize, x.numel() // len(inputs))
    for start in outputs[::step]:
        mine = slice(start, start + step)
        sides = (inputs, outputs[mine]) if transposed else (outputs[mine], inputs)
        strip = _rebuilt(bitmap, weight, packed, *sides)
        if step == len(outputs):
            dense_product(x, strip, bias, transposed, out)
        else:
            out[..., mine] = dense_product(x, strip, None if bias is None else bias[mine], transposed)
        del strip  # so that the next one takes its place in the cache


def sampled(bitmap: Any, a: Tensor, b: Tensor, values: Tensor) -> None:
    rows = a.shape[-1]
    step = _strip_size(rows, b.shape[-1], a.itemsize, a.numel() // rows)
    for start in range(0, rows, step):
        mine = a if step == rows else a[..., start : start + step]
        kernels().compress_strip(bitmap, dense_outer(mine, b), start, mine.shape[-1], values)
