"""Dense products for weights that are too full for the sparse kernels, a strip at a time.

A strip is rebuilt and used while it is still in cache. Strips divide the outputs, so no sum is rounded twice.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...runtime.extension import kernels
from ..products import as_matrix

_STRIP_BYTES = 8 << 20
_ALIGNMENT = 64  # a bitmap's word


def _strips(count: int, across: int, like: Tensor, batch: int) -> Iterator[tuple[int, int, Tensor]]:
    """The start and size of each strip of `count` lines, and flat scratch for it."""
    # Torch packs the samples again for every strip, which is only cheap if they are the smaller operand.
    widest = max(_STRIP_BYTES // (across * like.itemsize), 4 * batch, 4 * _ALIGNMENT)
    step = -(-count // (-(-count // widest) * _ALIGNMENT)) * _ALIGNMENT
    scratch = like.new_empty(min(step, count) * across)
    for start in range(0, count, step):
        size = min(step, count - start)
        yield start, size, scratch[: size * across]


def product(
    bitmap: Any, x: Tensor, weight: Tensor, packed: bool, bias: Tensor | None, transposed: bool, out: Tensor
) -> None:
    x, out = as_matrix(x), as_matrix(out)
    (batch, inputs), outputs = x.shape, out.shape[1]
    for start, size, strip in _strips(outputs, inputs, x, batch):
        corner = (0, inputs, start, size) if transposed else (start, size, 0, inputs)
        kernels().expand_strip(bitmap, weight, packed, *corner, strip)
        right = strip.view(inputs, size) if transposed else strip.view(size, inputs).T
        part = out if size == outputs else x.new_empty(batch, size)
        if bias is None:
            torch.mm(x, right, out=part)
        else:
            torch.addmm(bias[start : start + size], x, right, out=part)
        if part is not out:
            out[:, start : start + size] = part


def sampled(bitmap: Any, a: Tensor, b: Tensor, values: Tensor) -> None:
    a, b = as_matrix(a), as_matrix(b)
    batch, columns = b.shape
    for start, size, strip in _strips(a.shape[1], columns, a, batch):
        torch.mm(a[:, start : start + size].T, b, out=strip.view(size, columns))
        kernels().compress_strip(bitmap, strip, start, size, values)
