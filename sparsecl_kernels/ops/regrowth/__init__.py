"""Where a sparse matrix should grow: at its largest absent gradients, or at random."""

import torch
from torch import Tensor

from ...formats.pattern import Pattern
from ...runtime.checks import check_device, check_floating, check_integer
from ...runtime.op import Op
from ..products import as_matrix, autocast
from .shuffle import draw_keys


def topk_gradient(x: Tensor, grad_output: Tensor, pattern: Pattern, k: int) -> Tensor:
    """The `k` absent weights whose gradient, `grad_output.T @ x`, is largest in magnitude.

    `x` is a layer's input, `(..., in)`, `grad_output` is its output's gradient, `(..., out)`, and `pattern`
    is `(out, in)`. The result is int64 `(2, k)`: rows and columns in row-major order, as `rewire_` takes
    them. Gradients are summed and ranked in float32 at least, and the memory that this takes grows
    with `k`, not with the matrix. NaN ranks highest, and the lowest index wins a tie.

    >>> diagonal = sk.Pattern.from_mask(torch.eye(2, dtype=torch.bool))
    >>> x, grad_output = torch.tensor([[1.0, 2.0]]), torch.tensor([[1.0, -3.0]])
    >>> sk.functional.topk_gradient(x, grad_output, diagonal, 1).tolist()
    [[1], [0]]
    """
    k = _checked_count(pattern, k)
    rows, columns = pattern.shape
    for name, operand in ("x", x), ("grad_output", grad_output):
        check_floating(name, operand)
        check_device(name, operand, "pattern", pattern.col)
    if not x.dim() or x.shape[-1] != columns:
        raise ValueError(f"x must have shape (..., {columns}); got {tuple(x.shape)}")
    if grad_output.shape != (expected := (*x.shape[:-1], rows)):
        raise ValueError(f"grad_output must have shape {expected}; got {tuple(grad_output.shape)}")
    x, grad_output = autocast(x.detach(), grad_output.detach())
    dtype = torch.promote_types(x.dtype, grad_output.dtype)  # they differ in a layer that ran under autocast
    return _topk_gradient(
        as_matrix(x).to(dtype), as_matrix(grad_output).to(dtype), pattern.crow, pattern.col, k
    )


def random_absent(pattern: Pattern, k: int) -> Tensor:
    """`k` distinct entries that `pattern` lacks, drawn evenly: int64 `(2, k)`, in the order of the draw.

    The draw follows `torch.manual_seed`. It builds no mask, so its cost does not grow with the matrix's area.

    >>> pattern = sk.Pattern.from_mask(torch.tensor([[True, False], [True, True]]))
    >>> sk.functional.random_absent(pattern, 1).tolist()
    [[0], [1]]
    """
    k = _checked_count(pattern, k)
    return _random_absent(draw_keys(pattern.device), pattern.crow, pattern.col, pattern.shape[1], k)


def _checked_count(pattern: Pattern, k: int) -> int:
    if not isinstance(pattern, Pattern):
        raise TypeError(f"pattern must be a Pattern; got {type(pattern).__name__}")
    return check_integer("k", k, 0, pattern.shape[0] * pattern.shape[1] - pattern.nnz)


def new_indices(like: Tensor, k: int) -> Tensor:
    return like.new_empty(2, k, dtype=torch.int64)


_topk_gradient = Op(
    __name__,
    "topk_gradient(Tensor x, Tensor grad, Tensor crow, Tensor col, SymInt k) -> Tensor",
    lambda x, grad, crow, col, k: new_indices(x, k),
)
_random_absent = Op(
    __name__,
    "random_absent(Tensor keys, Tensor crow, Tensor col, SymInt columns, SymInt k) -> Tensor",
    lambda keys, crow, col, columns, k: new_indices(keys, k),
)
