"""Plain PyTorch with its dense products on oneDNN, which has twice the speed of torch's MKL on AMD's CPUs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from ..ops.dense.libraries import SMALLEST_ONEDNN_PRODUCT, library_linear
from ..ops.products import as_matrix


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return library_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (for_x, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            linear_on_onednn(grad, weight.T, None) if for_x else None,
            linear_on_onednn(grad.T, x.T, None) if for_weight else None,
            grad.sum(0) if for_bias else None,
        )


def linear_on_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear`, on oneDNN where that is quicker, forward and backward. It takes none of our kernels."""
    suits = x.is_cpu and x.dtype is torch.float32 and x.numel() * len(weight) >= SMALLEST_ONEDNN_PRODUCT
    if not suits or torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling():
        return linear(x, weight, bias)
    recorded = torch.is_grad_enabled() and any(
        each is not None and each.requires_grad for each in (x, weight, bias)
    )
    product: Any = _Linear.apply if recorded else library_linear
    return product(as_matrix(x), weight, bias).view(*x.shape[:-1], -1)


class OnOneDNN(TorchFunctionMode):
    """Takes `linear`, and `addmm` with a bias, forward and backward."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is linear and not kwargs and args[1].dim() == 2:
            return linear_on_onednn(args[0], args[1], args[2] if len(args) == 3 else None)
        if function is torch.addmm and not kwargs and args[0].shape == args[2].shape[1:]:
            return linear_on_onednn(args[1], args[2].T, args[0])
        return function(*args, **kwargs or {})


def on_onednn(function: Callable[..., Any]) -> Callable[..., Any]:
    def wrapped(*args: Any) -> Any:
        with OnOneDNN():
            return function(*args)

    return wrapped
