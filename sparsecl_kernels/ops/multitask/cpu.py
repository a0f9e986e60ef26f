"""The products on the C++ kernel, but for many rows of one task, which repay masking a copy of the weight."""

from torch import Tensor

from ...runtime.extension import kernels
from ...runtime.op import contiguous
from ..machine import machine_of
from ..products import new_output
from . import reference
from .reference import multitask_outer as multitask_outer

# Cycles for a vector of weights: to multiply a row by it on our kernel, and to mask a copy of it.
_PRODUCT, _COPY = 0.7, 40


def multitask_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, stack: Tensor, tasks: Tensor | None, transposed: bool
) -> Tensor:
    outputs, inputs = weight.shape
    rows = x.numel() // max(inputs, 1)
    if transposed or not rows or _repays_a_copy(x, rows, tasks):
        return reference.multitask_product(x, weight, bias, stack, tasks, transposed)
    out, masks = new_output(x, outputs), 1 if tasks is None else len(stack)
    tensors = x.contiguous(), weight.contiguous(), contiguous(bias), stack.contiguous(), contiguous(tasks)
    kernels().multitask_product(*tensors, rows, inputs, outputs, masks, out)
    return out


def _repays_a_copy(x: Tensor, rows: int, tasks: Tensor | None) -> bool:
    saved = rows * (_PRODUCT - machine_of(kernels(), x.dtype).dense)
    return saved > _COPY and (tasks is None or saved > _COPY * len(tasks.unique()))
