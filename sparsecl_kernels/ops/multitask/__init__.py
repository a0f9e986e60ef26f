"""Products with one weight under a mask that each sample picks from a stack.

The product, its transpose and the outer product are each other's gradients.
"""

from typing import Any

import torch
from torch import Tensor

from ...formats.mask_stack import MaskStack
from ...runtime.checks import check_device, check_tensor
from ...runtime.op import Op
from ..products import bias_gradient, check_linear_shapes, new_output, operands
from ..supermask import check_stack


def multitask_linear(
    x: Tensor, weight: Tensor, masks: MaskStack, tasks: Tensor, bias: Tensor | None = None
) -> Tensor:
    """`linear(x[i], weight * masks[tasks[i]], bias)` for each sample `i`, reading `weight` once for all.

    `x` is `(samples, ..., in)`, `weight` and each mask are `(out, in)`, `tasks` is int32 or int64
    `(samples,)`, and the result is `(samples, ..., out)`.

    >>> masks = sk.MaskStack.from_bool(torch.tensor([[[True, False]], [[True, True]]]))
    >>> weight, tasks = torch.tensor([[3.0, 4.0]]), torch.tensor([1, 0])
    >>> sk.functional.multitask_linear(torch.ones(2, 2), weight, masks, tasks).tolist()
    [[7.0], [3.0]]
    """
    x, weight, bias = operands(x, weight, bias)
    if weight.dim() != 2:
        raise ValueError(f"weight must have shape (out, in); got {tuple(weight.shape)}")
    check_stack(masks, weight)
    check_linear_shapes(x, bias, *weight.shape)
    check_tensor("tasks", tasks)
    check_device("tasks", tasks, "x", x)
    if tasks.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"tasks must be int32 or int64; got {tasks.dtype}")
    if x.dim() < 2 or tasks.shape != x.shape[:1]:
        raise ValueError(
            "x and tasks must have shapes (samples, ..., in) and (samples,); "
            f"got {tuple(x.shape)} and {tuple(tasks.shape)}"
        )
    return multitask_product(x, weight, bias, masks.words, tasks.long(), False)


def _save_product(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, stack, tasks, ctx.transposed = inputs
    for_x, for_weight = ctx.needs_input_grad[:2]
    ctx.save_for_backward(x if for_weight else None, weight if for_x else None, stack, tasks)


def _product_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, *masks = ctx.saved_tensors
    for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
    grad_x = multitask_product(grad, weight, None, *masks, not ctx.transposed) if for_x else None
    grad_weight = _outer(*((x, grad) if ctx.transposed else (grad, x)), *masks) if for_weight else None
    return grad_x, grad_weight, bias_gradient(grad) if for_bias else None, None, None, None


def _save_outer(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _outer_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, b, *masks = ctx.saved_tensors
    grad_a = multitask_product(b, grad, None, *masks, False) if ctx.needs_input_grad[0] else None
    grad_b = multitask_product(a, grad, None, *masks, True) if ctx.needs_input_grad[1] else None
    return grad_a, grad_b, None, None


# x @ W.T + bias, or x @ W + bias when transposed, where W is the weight under the sample's mask. Without
# `tasks`, the stack is one mask, in any shape, which all take. Unlike the masked product, it keeps no plan.
multitask_product = Op(
    __name__,
    "multitask_product(Tensor x, Tensor weight, Tensor? bias, Tensor stack, Tensor? tasks, bool transposed)"
    " -> Tensor",
    lambda x, weight, bias, stack, tasks, transposed: new_output(x, weight.shape[int(transposed)]),
    _save_product,
    _product_backward,
)
# The sum of each sample's a.T @ b under its mask.
_outer = Op(
    __name__,
    "multitask_outer(Tensor a, Tensor b, Tensor stack, Tensor? tasks) -> Tensor",
    lambda a, b, stack, tasks: a.new_empty(a.shape[-1], b.shape[-1]),
    _save_outer,
    _outer_backward,
)
