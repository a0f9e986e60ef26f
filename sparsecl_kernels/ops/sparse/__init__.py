"""Products with a matrix that is stored as its values and a `Pattern`.

The product, its transpose and the sampled product are each other's gradients, as are scatter and gather.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...formats.pattern import UNSTRUCTURED, Pattern
from ...runtime.checks import check_device
from ...runtime.op import Op, new_like
from ..epilogue import activation_code, check_residual, finish, runs_on_cpu_kernels
from ..products import bias_gradient, check_linear_shapes, new_output, operands
from . import cpu


def sparse_linear(
    x: Tensor,
    values: Tensor,
    pattern: Pattern,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`linear(x, W, bias)`, where W holds `values` at `pattern`, in row-major order, and is 0 elsewhere.

    `x` is `(..., in)`, `pattern` is `(out, in)`, `values` is `(nnz,)`, and the result is `(..., out)`.
    `residual`, of that shape, is added, and then `activation`, such as "relu", "gelu" or "silu", is applied.
    Without gradients, the CPU kernels do both before they store the result.

    >>> pattern = sk.Pattern.from_mask(torch.tensor([[True, False, True], [False, True, False]]))
    >>> sk.functional.sparse_linear(torch.ones(3), torch.tensor([1.0, 2.0, 5.0]), pattern)
    tensor([3., 5.])
    """
    if not isinstance(pattern, Pattern):
        raise TypeError(f"pattern must be a Pattern; got {type(pattern).__name__}")
    x, values, bias = operands(x, values, bias, "values")
    crow, col, (rows, columns) = pattern.crow, pattern.col, pattern.shape
    check_device("pattern", col, "x", x)
    check_linear_shapes(x, bias, rows, columns)
    if values.shape != col.shape:
        raise ValueError(
            f"values must have shape ({pattern.nnz},), like the pattern; got {tuple(values.shape)}"
        )
    arguments = x, values, bias, crow, col, columns, *(pattern.block or UNSTRUCTURED), False
    if activation is None and residual is None:
        return sparse_product(*arguments)
    code = activation_code(activation)
    if residual is not None:
        check_residual(residual, x, (*x.shape[:-1], rows))
        residual = residual.to(x.dtype)
    if runs_on_cpu_kernels(x, values, bias, crow, col, residual):
        return cpu.finished_product(x, values, bias, crow, col, columns, residual, code)
    return finish(sparse_product(*arguments), None, residual, code)


def frozen_product(*operands: Any) -> Callable[[Tensor], Tensor]:
    """For inference on a GPU: `sparse_product` as a function of x, given its other operands but the last."""
    from .gpu.frozen import FrozenProduct

    return FrozenProduct(*operands).__call__


def _save_product(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, values, _, crow, col, ctx.columns, *ctx.block, ctx.transposed = inputs
    for_x, for_values = ctx.needs_input_grad[:2]
    ctx.save_for_backward(x if for_values else None, values if for_x else None, crow, col)


def _product_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, values, *indices = ctx.saved_tensors
    for_x, for_values, for_bias = ctx.needs_input_grad[:3]
    grad_x = grad_values = None
    if for_x and for_values and not ctx.transposed and not torch.is_grad_enabled():
        grad_x, grad_values = sparse_product_backward(grad, x, values, *indices, *ctx.block)
    else:
        if for_x:
            grad_x = sparse_product(grad, values, None, *indices, ctx.columns, *ctx.block, not ctx.transposed)
        if for_values:
            grad_values = sampled_product(*((x, grad) if ctx.transposed else (grad, x)), *indices, *ctx.block)
    return grad_x, grad_values, bias_gradient(grad) if for_bias else None, *[None] * 6


def _save_sampled(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.block = inputs[4:]


def _sampled_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, b, *indices = ctx.saved_tensors
    matrix = grad, None, *indices, b.shape[-1], *ctx.block
    grad_a = sparse_product(b, *matrix, False) if ctx.needs_input_grad[0] else None
    grad_b = sparse_product(a, *matrix, True) if ctx.needs_input_grad[1] else None
    return grad_a, grad_b, None, None, None, None


def _save_scatter(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])


def _save_gather(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])
    ctx.columns = inputs[0].shape[1]


def _fake_product(x: Tensor, values: Tensor, bias: Any, crow: Tensor, col: Tensor, *settings: Any) -> Tensor:
    columns, _, _, transposed = settings
    return new_output(x, columns if transposed else crow.shape[0] - 1)


_INDICES = "Tensor crow, Tensor col"
_BLOCK = "int block_rows, int block_columns"

# x @ W.T + bias, or x @ W + bias when transposed.
sparse_product = Op(
    __name__,
    f"sparse_product(Tensor x, Tensor values, Tensor? bias, {_INDICES}, SymInt columns, {_BLOCK}, "
    "bool transposed) -> Tensor",
    _fake_product,
    _save_product,
    _product_backward,
    by_sample=True,
)
# (a.T @ b)[pattern], for a (..., rows) and b (..., columns).
sampled_product = Op(
    __name__,
    f"sampled_product(Tensor a, Tensor b, {_INDICES}, {_BLOCK}) -> Tensor",
    lambda a, b, crow, col, *_: a.new_empty(col.shape),
    _save_sampled,
    _sampled_backward,
)
# grad @ W and (grad.T @ x)[pattern], in one sweep.
sparse_product_backward = Op(
    __name__,
    f"sparse_product_backward(Tensor grad, Tensor x, Tensor values, {_INDICES}, {_BLOCK}) "
    "-> (Tensor, Tensor)",
    lambda grad, x, values, *_: (new_like(x), new_like(values)),
)
# W itself, (rows, columns).
scatter_values = Op(
    __name__,
    f"scatter_values(Tensor values, {_INDICES}, SymInt columns) -> Tensor",
    lambda values, crow, col, columns: values.new_empty((crow.shape[0] - 1, columns)),
    _save_scatter,
    lambda ctx, grad: (gather_values(grad, *ctx.saved_tensors), None, None, None),
)
# dense[pattern].
gather_values: Op = Op(
    __name__,
    f"gather_values(Tensor dense, {_INDICES}) -> Tensor",
    lambda dense, crow, col: dense.new_empty(col.shape),
    _save_gather,
    lambda ctx, grad: (scatter_values(grad, *ctx.saved_tensors, ctx.columns), None, None),
)
