"""The product in Triton, for a few rows of each task. More of them repay a masked copy for cuBLAS."""

import triton.language as tl
from torch import Tensor

from ...runtime.bits import word_count
from ...runtime.gpu.launch import ceil_div, kernel, tile_for
from ...runtime.gpu.primitives import Pointer, Scalar, load_float, load_windows, program, span
from ...runtime.gpu.proven import may_run
from ...runtime.op import contiguous
from ..products import new_output
from . import reference
from .reference import multitask_outer as multitask_outer

_MOST_ROWS_A_MASK = 8  # the kernel has no use for tensor cores


@kernel("rows", "run", "masks")
def _product(
    out: Pointer,
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    stack: Pointer,
    tasks: Pointer,
    rows: Scalar,
    run: Scalar,
    masks: Scalar,
    inputs: Scalar,
    outputs: Scalar,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """Neighbouring programs take the same weights, so that all but one find them in the cache.

    Each run of rows has one task. A task that has no mask gives NaN, since raising would need the host.
    """
    tiles, count = tl.cdiv(rows, ROWS), tl.cast(outputs, tl.int64) * inputs
    row, output = span(program() % tiles, ROWS)[:, None], span(program() // tiles, OUTPUTS)[None, :]
    live, lane = (row < rows) & (output < outputs), tl.arange(0, 32)[None, None, :]
    task = row * 0
    if tasks is not None:
        task = tl.load(tasks + row // run, row < rows, 0)
    known = (task >= 0) & (task < masks)
    words = stack + tl.where(known, task, 0) * tl.cdiv(count, 32)
    starts = tl.where(live, output * inputs, count)
    sums = tl.zeros((ROWS, OUTPUTS, 32), tl.float32)
    for first in range(0, inputs, 32):
        at = first + lane
        w = load_float(
            weight + output[:, :, None] * inputs + at, (output < outputs)[:, :, None] & (at < inputs)
        )
        values = load_float(x + row[:, :, None] * inputs + at, (row < rows)[:, :, None] & (at < inputs))
        kept = (load_windows(words, starts + first, count)[:, :, None] >> lane) & 1 != 0
        sums = tl.where(kept, sums + w * values, sums)
    total = tl.sum(sums, 2)
    if bias is not None:
        total += load_float(bias + output, output < outputs)
    tl.store(out + row * outputs + output, tl.where(known, total, float("nan")), live)


def multitask_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, stack: Tensor, tasks: Tensor | None, transposed: bool
) -> Tensor:
    outputs, inputs = weight.shape
    rows = x.numel() // max(inputs, 1)
    masks, runs = (1, 1) if tasks is None else (len(stack), len(tasks))
    if transposed or not 0 < rows <= _MOST_ROWS_A_MASK * min(masks, runs) or not may_run(_product.name):
        return reference.multitask_product(x, weight, bias, stack, tasks, transposed)
    out, together = new_output(x, outputs), tile_for(rows, 1, 8)
    stack = stack.contiguous().view(masks, word_count(weight.numel()))
    tensors = out, x.contiguous(), weight.contiguous(), contiguous(bias), stack, contiguous(tasks)
    programs = ceil_div(rows, together) * ceil_div(outputs, 8)
    _product(programs, *tensors, rows, rows // runs, masks, inputs, outputs, ROWS=together, OUTPUTS=8)
    return out
