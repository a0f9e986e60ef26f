"""What a product does to its sums before it stores them: `activation(sums + bias + residual)`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ..runtime.backend import backend_module
from ..runtime.checks import check_device, check_floating
from ..runtime.extension import kernels
from ..runtime.op import is_plain_inference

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


def runs_on_cpu_kernels(x: Tensor, *others: Tensor | None) -> bool:
    """Whether a C++ kernel can apply the epilogue, which has no gradient of its own."""
    return is_plain_inference(x, *others) and backend_module(x) == "cpu"


def finish_(sums: Tensor, residual: Tensor | None, activation: int) -> Tensor:
    """The rest of the epilogue for a product that a library made. It may overwrite `sums`, in one pass."""
    if residual is None and not activation:
        return sums
    alike = residual is None or (residual.dtype is sums.dtype and residual.shape == sums.shape)
    if alike and runs_on_cpu_kernels(sums, residual):
        order = sorted(range(sums.dim()), key=sums.stride, reverse=True)
        if (flat := sums.permute(order)).is_contiguous():
            added = None if residual is None else residual.permute(order).contiguous()
            kernels().apply_epilogue(flat, added, activation)
            return sums
    return finish(sums, None, residual, activation)
