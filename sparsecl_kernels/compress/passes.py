"""Forward passes that can wait at a layer, so that a model is run once and not once for each layer.

A pass is a greenlet: a thread each would bring its own OpenMP team, allocator arena and cuBLAS workspace.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..ops.dense.libraries import library_linear
from .batches import Batch
from .spilling import Activations, Scratch


class Pass(greenlet):
    """One call of a model, which an `intercepted` layer can make `wait`."""

    def __init__(self, model: nn.Module, batch: Batch, scratch: Scratch) -> None:
        super().__init__(partial(batch.through, model))
        self.activations = Activations(scratch)
        self.layer: nn.Module | None = None  # where it waits
        self.input: Any = None  # of that layer

    def advance(self) -> Any:
        """Runs until the pass waits again or ends. At the end it returns the model's output."""
        self.layer = self.input = None
        with _own_modes():
            return self.switch()

    def wait(self, layer: nn.Module, x: Tensor) -> None:
        self.layer, self.input = layer, x
        with _own_modes():
            self.parent.switch()

    def close(self) -> None:
        self.input = None
        with _own_modes():
            self.throw()
        self.activations.release()


def current_pass() -> Any:
    return getcurrent()


@contextmanager
def _own_modes() -> Iterator[None]:
    """torch keeps these for the thread, and a model may be inside a block that sets them when it waits."""
    autocast = [
        (kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")
    ]
    grad = torch.is_grad_enabled()
    try:
        yield
    finally:
        torch.set_grad_enabled(grad)
        for kind, enabled, dtype in autocast:
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)


@contextmanager
def intercepted(layers: Iterable[nn.Module], at: Callable[[nn.Module, Tensor], Tensor]) -> Iterator[None]:
    """Calls of these layers go to `at(layer, x)`. Their hooks still run."""

    def forward(layer: nn.Module, *args: Tensor, **kwargs: Tensor) -> Tensor:
        return at(layer, *args, *kwargs.values())

    layers = list(layers)
    try:
        for layer in layers:
            vars(layer)["forward"] = partial(forward, layer)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def own_output(layer: nn.Module, x: Tensor) -> Tensor:
    """What an `intercepted` layer would have returned."""
    return type(layer).forward(layer, x)


class FastDense(TorchFunctionMode):
    """Sends dense products that need no gradient to the fastest library, and tells a pass what it made.

    Under any such mode `nn.TransformerEncoder` leaves its fused path, which would call no layer.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is nn.functional.linear and len(args) == 3 and _are_plain(*args):
            result = library_linear(*args)
        elif (
            function is torch.addmm
            and not kwargs
            and args[0].shape == args[2].shape[1:]
            and _are_plain(args[1], args[2], args[0])
        ):
            result = library_linear(args[1], args[2].T, args[0])
        else:
            result = function(*args, **kwargs or {})
        if isinstance(running := getcurrent(), Pass):
            running.activations.note(result, (args, kwargs))
        return result


def _are_plain(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    tensors = [each for each in (x, weight, bias) if each is not None]
    return (
        weight.dim() == 2
        and not (torch.is_grad_enabled() or x.is_nested or torch.is_autocast_enabled(x.device.type))
        and all(type(each) in (Tensor, nn.Parameter) and each.dtype is x.dtype for each in tensors)
    )
