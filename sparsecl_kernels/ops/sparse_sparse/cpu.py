"""`Winners` times a sparse weight on the C++ kernels, which never hold more than a strip of it densely."""

from torch import Tensor

from ...runtime.extension import kernels
from ...runtime.op import contiguous, new_like
from ..products import new_output
from ..sparse.cpu import bitmap_of
from ..winners.cpu import batch_and_k


def fanout_product(
    active: Tensor,
    indices: Tensor,
    values: Tensor,
    crow: Tensor,
    col: Tensor,
    bias: Tensor | None,
    columns: int,
) -> Tensor:
    out = new_output(active, columns)
    inputs = active.contiguous(), indices.contiguous(), values.contiguous(), contiguous(bias)
    kernels().fanout_product(bitmap_of(crow, col, columns), *batch_and_k(indices), *inputs, out)
    return out


def fanout_product_backward(
    grad: Tensor, active: Tensor, indices: Tensor, values: Tensor, crow: Tensor, col: Tensor
) -> tuple[Tensor, Tensor]:
    grads = new_like(active), new_like(values)
    inputs = grad.contiguous(), active.contiguous(), indices.contiguous(), values.contiguous()
    kernels().fanout_product_backward(
        bitmap_of(crow, col, grad.shape[-1]), *batch_and_k(indices), *inputs, *grads
    )
    return grads
