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
