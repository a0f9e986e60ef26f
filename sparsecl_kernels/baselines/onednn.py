"""Plain PyTorch with its dense products on oneDNN, which has twice the speed of torch's MKL on AMD's CPUs."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..ops.dense import quick_linear


class OnOneDNN(TorchFunctionMode):
    """Takes `linear`, and `addmm` with a bias, forward and backward."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.linear and not kwargs and args[1].dim() == 2:
            return quick_linear(args[0], args[1], args[2] if len(args) == 3 else None)
        if function is torch.addmm and not kwargs and args[0].shape == args[2].shape[1:]:
            return quick_linear(args[1], args[2].T, args[0])
        return function(*args, **kwargs or {})


def on_onednn(function: Callable[..., Any]) -> Callable[..., Any]:
    def wrapped(*args: Any) -> Any:
        with OnOneDNN():
            return function(*args)

    return wrapped
