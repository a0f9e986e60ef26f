"""Dense products on the C++ kernel, which applies a mask as it packs the weight."""

from torch import Tensor

from ...runtime.extension import kernels
from ...runtime.op import contiguous
from ..products import new_output


def blocked_product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    transposed: bool,
    stack: Tensor | None = None,
    tasks: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`dense_product`, with no empty operand. Without `tasks`, the `stack` is the words of one mask."""
    rows, columns = weight.shape
    inputs, outputs = (rows, columns) if transposed else (columns, rows)
    out = new_output(x, outputs) if out is None else out
    operands = x.contiguous(), weight.contiguous(), contiguous(bias)
    kernels().blocked_product(
        *operands, *_masks(stack, tasks), x.numel() // inputs, rows, columns, transposed, out
    )
    return out


def blocked_outer(a: Tensor, b: Tensor, stack: Tensor | None = None, tasks: Tensor | None = None) -> Tensor:
    """`dense_outer`, likewise."""
    rows, columns = a.shape[-1], b.shape[-1]
    out = a.new_empty(rows, columns)
    kernels().blocked_outer(
        a.contiguous(), b.contiguous(), *_masks(stack, tasks), a.numel() // rows, rows, columns, out
    )
    return out


def _masks(stack: Tensor | None, tasks: Tensor | None) -> tuple[Tensor | None, Tensor | None, int]:
    if stack is None:
        return None, None, 1
    return (
        (stack.contiguous(), None, 1)
        if tasks is None
        else (stack.contiguous(), tasks.contiguous(), len(stack))
    )
