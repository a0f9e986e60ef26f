"""Runs a model for inference with the work between its products fused.

TorchDynamo captures the model's Python as graphs, and guards them, so a call that would take another path
gets another graph. `rewrite` then finds what to fuse in each graph. No code is generated but Python.
"""

from collections.abc import Callable
from functools import wraps
from itertools import count
from typing import Any, TypeVar, cast

import torch
from torch import nn

from ...runtime.checks import check_module
from ...runtime.op import is_transformed
from ...runtime.torch_compat import (
    any_requires_grad,
    has_global_hooks,
    is_tracing,
)
from .capture import Capture

Model = TypeVar("Model", bound=nn.Module)

_MOST_CHANGES = 3  # each costs a new capture, so a model that keeps changing is left to Dynamo's guards


def fuse(model: Model) -> Model:
    """Returns a module that has the outputs and methods of `model`, and runs inference faster.

    On the CPU, each matrix product is fused with the bias, batch norm, activation, residual and layer norm
    around it, and attention runs as one kernel. Whatever cannot be fused runs as before. The first call
    captures the model's graph, which takes seconds, and so does a call that takes another path through the
    model's code. Later calls may have any batch size and length.

    The result shares its weights, submodules, hooks and mode with `model`, and calling `model` itself still
    runs unfused. The outputs have no gradient, unless an input requires one, in which case the call runs
    unfused.

    >>> model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)).eval()
    >>> sk.fuse(sk.quantize_(model))(torch.randn(5, 64)).shape
    torch.Size([5, 64])
    """
    check_module("model", model)
    if isinstance(model, Fused):
        return model
    kind = type(model)
    members = {"forward": _fused_forward(model), "_unfused": (model,), "__module__": kind.__module__}
    fused: Any = object.__new__(type(kind.__name__, (Fused, kind), members))
    object.__setattr__(fused, "__dict__", vars(model))
    return cast(Model, fused)


class Fused:
    """A second view of a model's state. As it is of the model's class, methods like `generate` call it."""

    _unfused: tuple[nn.Module]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """A new module that is made from this one's class, such as a slice, is an ordinary one."""
        self.__class__ = type(self._unfused[0])  # type: ignore[assignment]
        type(self).__init__(self, *args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return fuse, self._unfused


def _fused_forward(model: nn.Module) -> Callable[..., Any]:
    captures, changes = list[Capture](), count()

    @wraps(type(model).forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if vars(self) is not vars(model):  # a replica
            return type(model).forward(self, *args, **kwargs)
        if torch.compiler.is_compiling() or is_tracing() or is_transformed() or has_global_hooks():
            return model.forward(*args, **kwargs)
        if torch.is_grad_enabled() and any_requires_grad(*args, **kwargs):
            return model.forward(*args, **kwargs)
        if not (captures and captures[0].is_current()):
            captures[:] = [Capture(model, next(changes) < _MOST_CHANGES, (args, kwargs))]
        return captures[0](args, kwargs)

    return forward
