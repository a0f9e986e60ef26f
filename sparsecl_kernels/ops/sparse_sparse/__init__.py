"""`Winners` times a sparse `(in, out)` weight, of which only the winners' rows are read."""

from typing import Any

import torch
from torch import Tensor

from ...runtime.op import Op, new_like
from ..products import bias_gradient, new_output
from . import reference


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    # The reference is made of differentiable ops, for a gradient that may be differentiated in turn.
    backward = reference.fanout_product_backward if torch.is_grad_enabled() else _fanout_product_backward
    grad_active, grad_values = backward(grad, *ctx.saved_tensors)
    grad_bias = bias_gradient(grad) if ctx.needs_input_grad[5] else None
    return grad_active, None, grad_values, None, None, grad_bias, None


_OPERANDS = "Tensor active, Tensor indices, Tensor values, Tensor crow, Tensor col"

# Winners(active, indices, in).to_dense() @ W + bias, where W holds `values` at `crow` and `col`.
fanout_product = Op(
    __name__,
    f"fanout_product({_OPERANDS}, Tensor? bias, SymInt columns) -> Tensor",
    lambda active, *rest: new_output(active, rest[-1]),
    _save,
    _backward,
)
# The gradients of `active` and `values`, in one sweep.
_fanout_product_backward = Op(
    __name__,
    f"fanout_product_backward(Tensor grad, {_OPERANDS}) -> (Tensor, Tensor)",
    lambda grad, active, indices, values, *_: (new_like(active), new_like(values)),
)
