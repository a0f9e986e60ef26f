"""SGD on a linear softmax head, an example at a time, without ever forming the changed weight.

A step subtracts `lr * outer(features, error)`, where the error is the softmax less the one-hot label. So the
logits of any later example follow from the first weight and its dot products with the features so far.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ...formats.winners import Winners
from ...nn.winners import WinnersLinear

Features = Tensor | Winners
Head = nn.Linear | WinnersLinear


def dense(features: Features) -> Tensor:
    return features.to_dense() if isinstance(features, Winners) else features


def weight_of(head: Head) -> Tensor:
    """A view `(features, classes)`."""
    return head.weight if isinstance(head, WinnersLinear) else head.weight.T


def couplings(head: Head, later: Tensor, earlier: Tensor, lr: float) -> Tensor:
    """`(later, earlier)`: how much of each earlier example's error a step adds to each later one's logits."""
    return (later @ earlier.T + (head.bias is not None)) * -lr


def one_hot(labels: Tensor, like: Tensor) -> Tensor:
    """`(examples, classes)`, with the classes and dtype of the logits `like`."""
    return like.new_zeros(len(labels), like.shape[1]).scatter_(1, labels[:, None], 1)


def trajectory_errors(logits: Tensor, coupling: Tensor, labels: Tensor) -> Tensor:
    """Each step's error `(steps, classes)`, from the first weight's `logits` and the steps' `couplings`."""
    return _Errors.apply(logits, coupling.tril(-1).to(logits.dtype), one_hot(labels, logits))


class _Errors(torch.autograd.Function):
    """A triangular recurrence, whose adjoint is another. Autograd would copy the errors at every step."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, coupling: Tensor, targets: Tensor) -> Tensor:
        errors = torch.zeros_like(targets)
        by_class = errors.T
        for first, row, target, error in zip(logits, coupling, targets, errors, strict=True):
            torch.sub(torch.addmv(first, by_class, row).softmax(0), target, out=error)
        ctx.save_for_backward(coupling, errors, targets)
        return errors

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        coupling, errors, targets = ctx.saved_tensors
        grad_logits = torch.zeros_like(errors)
        by_class = grad_logits.T
        steps = zip(grad, coupling.T.contiguous(), errors + targets, grad_logits, strict=True)
        for direct, column, softmax, out in reversed(list(steps)):
            weighted = torch.addmv(direct, by_class, column).mul_(softmax)
            torch.addcmul(weighted, softmax, weighted.sum(), value=-1, out=out)
        return grad_logits, grad_logits @ errors.T, None


class SharedMatrix:
    """Products of many single rows with one matrix, whose gradient is then one product and not a sum of many.

    It has first derivatives only.
    """

    def __init__(self, matrix: Tensor) -> None:
        self._factors: list[tuple[Tensor, Tensor]] = []
        self._matrix = _Collect.apply(matrix, self._factors)

    def times(self, rows: Tensor, transposed: bool = False) -> Tensor:
        """`rows @ matrix`, or `rows @ matrix.T`."""
        return _Times.apply(rows, self._matrix, transposed, self._factors)


class _Times(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, matrix: Tensor, transposed: bool, factors: list[Any]) -> Tensor:
        ctx.save_for_backward(rows, matrix)
        ctx.transposed, ctx.factors = transposed, factors
        return rows @ (matrix.T if transposed else matrix)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        rows, matrix = ctx.saved_tensors
        ctx.factors.append((grad, rows.detach()) if ctx.transposed else (rows.detach(), grad))
        return grad @ (matrix if ctx.transposed else matrix.T).to(grad.dtype), None, None, None


class _Collect(torch.autograd.Function):
    """Autograd comes to it after every product that it fed."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, factors: list[Any]) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.factors, ctx.by_rows = factors, matrix.is_contiguous()
        return matrix.view_as(matrix)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor, None]:
        left, right = (torch.cat(side) for side in zip(*ctx.factors, strict=True))
        ctx.factors.clear()
        return left.T @ right if ctx.by_rows else (right.T @ left).T, None  # laid out as the matrix is
