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
    rows, masks = x.numel() // max(inputs, 1), 1 if tasks is None else len(stack)
    if transposed or not rows or _repays_copies(x, rows, inputs, outputs, masks, tasks):
        return reference.multitask_product(x, weight, bias, stack, tasks, transposed)
    out = new_output(x, outputs)
    tensors = x.contiguous(), weight.contiguous(), contiguous(bias), stack.contiguous(), contiguous(tasks)
    kernels().multitask_product(*tensors, rows, inputs, outputs, masks, out)
    return out


def _repays_copies(x: Tensor, rows: int, inputs: int, outputs: int, masks: int, tasks: Tensor | None) -> bool:
    """The tasks are counted only if one copy would be repaid."""
    choose, call = costs.multitask_linear.choose, (kernels(), torch.get_num_threads(), x.dtype)
    if choose(*call, rows, inputs, outputs, 1) is not costs.Kernel.DENSE:
        return False
    in_use = 1 if tasks is None else int(tasks.clamp(0, masks).bincount().count_nonzero())
    return choose(*call, rows, inputs, outputs, in_use) is costs.Kernel.DENSE
