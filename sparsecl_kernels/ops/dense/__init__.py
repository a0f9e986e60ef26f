"""The dense product, in the quickest way that the CPU has. It is its own gradient."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from ...runtime.op import Op
from ..products import as_matrix, bias_gradient, new_output
from .quickest import worth_an_op


def quick_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear`, for operands that have been checked."""
    if x.is_cpu and not torch.compiler.is_compiling() and x.numel() * weight.shape[0] >= worth_an_op(x.dtype):
        return _dense_linear(as_matrix(x), weight, bias).view(*x.shape[:-1], -1)
    return linear(x, weight, bias)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    for_x, for_weight = ctx.needs_input_grad[:2]
    ctx.save_for_backward(inputs[0] if for_weight else None, inputs[1] if for_x else None)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    for_x, for_weight = ctx.needs_input_grad[:2]
    return (
        _dense_linear(grad, weight.T, None) if for_x else None,
        _dense_linear(grad.T, x.T, None) if for_weight else None,
        bias_gradient(grad) if any(ctx.needs_input_grad[2:]) else None,
    )


# linear, on a matrix.
_dense_linear: Op = Op(
    __name__,
    "dense_linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor",
    lambda x, weight, bias: new_output(x, weight.shape[0]),
    _save,
    _backward,
    by_sample=True,
)
