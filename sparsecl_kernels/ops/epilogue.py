"""What a product does to its sums before it stores them: `activation(sums + bias + residual)`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ..runtime.checks import check_device, check_floating

# In the order of `Activation` in csrc/epilogue.h.
ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": torch.relu,
    "relu6": functional.relu6,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": functional.silu,
    "hardswish": functional.hardswish,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}
_CODES = {name: code for code, name in enumerate(ACTIVATIONS)}
_FUNCTIONS = tuple(ACTIVATIONS.values())


def activation_code(name: str | None) -> int:
    """How ops and kernels name an activation."""
    if not (name is None or isinstance(name, str)) or name not in _CODES:
        raise ValueError(f"activation must be one of {', '.join(map(str, _CODES))}; got {name!r}")
    return _CODES[name]


def check_residual(residual: Tensor, x: Tensor, shape: tuple[int, ...]) -> None:
    check_floating("residual", residual)
    check_device("residual", residual, "x", x)
    if residual.shape != shape:
        raise ValueError(f"residual must have the output's shape, {shape}; got {tuple(residual.shape)}")


def finish(sums: Tensor, bias: Tensor | None, residual: Tensor | None, activation: int) -> Tensor:
    """The epilogue in plain PyTorch."""
    for term in bias, residual:
        if term is not None:
            sums = sums + term.to(sums.dtype)
    return _FUNCTIONS[activation](sums)
