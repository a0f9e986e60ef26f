"""The products on the C++ kernels."""

import torch
from torch import Tensor

from ...runtime.extension import kernels
from ...runtime.op import contiguous
from ..dense.blocked import blocked_outer, blocked_product
from ..products import new_output
from . import reference
from .costs import BLOCKED, DENSE, multitask_linear


def multitask_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, stack: Tensor, tasks: Tensor | None, transposed: bool
) -> Tensor:
    if not (x.numel() and weight.numel()):
        return reference.multitask_product(x, weight, bias, stack, tasks, transposed)
    extension, (outputs, inputs), batch = kernels(), weight.shape, x.numel() // x.shape[-1]
    masks, tasks = 1 if tasks is None else len(stack), contiguous(tasks)
    sizes = batch, outputs, inputs, 1 if tasks is None else extension.count_tasks(tasks, masks), transposed
    kernel = multitask_linear.choose(extension, torch.get_num_threads(), x.dtype, *sizes)
    if kernel is DENSE:
        return reference.multitask_product(x, weight, bias, stack, tasks, transposed)
    if kernel is BLOCKED:
        return blocked_product(x, weight, bias, transposed, stack, tasks)
    out, tensors = new_output(x, outputs), (x.contiguous(), weight.contiguous(), contiguous(bias))
    extension.multitask_product(*tensors, stack.contiguous(), tasks, batch, inputs, outputs, masks, out)
    return out


def multitask_outer(a: Tensor, b: Tensor, stack: Tensor, tasks: Tensor | None) -> Tensor:
    return (blocked_outer if a.numel() and b.numel() else reference.multitask_outer)(a, b, stack, tasks)
