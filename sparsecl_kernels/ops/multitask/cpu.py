"""The products on the C++ kernel, but for many rows of one task, which repay masking a copy of the weight."""

import torch
from torch import Tensor

from ...runtime.extension import kernels
from ...runtime.op import contiguous
from ..products import new_output
from . import costs, reference
from .reference import multitask_outer as multitask_outer


def multitask_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, stack: Tensor, tasks: Tensor | None, transposed: bool
) -> Tensor:
    outputs, inputs = weight.shape
    rows = x.numel() // max(inputs, 1)
    if transposed or not rows or _repays_copies(x, rows, inputs, outputs, tasks):
        return reference.multitask_product(x, weight, bias, stack, tasks, transposed)
    out, masks = new_output(x, outputs), 1 if tasks is None else len(stack)
    tensors = x.contiguous(), weight.contiguous(), contiguous(bias), stack.contiguous(), contiguous(tasks)
    kernels().multitask_product(*tensors, rows, inputs, outputs, masks, out)
    return out


def _repays_copies(x: Tensor, rows: int, inputs: int, outputs: int, tasks: Tensor | None) -> bool:
    """The tasks are counted only if one copy would be repaid."""
    choose, call = costs.multitask_linear.choose, (kernels(), torch.get_num_threads(), x.dtype)
    if choose(*call, rows, inputs, outputs, 1) is not costs.Kernel.DENSE:
        return False
    return tasks is None or choose(*call, rows, inputs, outputs, len(tasks.unique())) is costs.Kernel.DENSE
