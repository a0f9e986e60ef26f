"""Shows a listener a layer's input and its output's gradient, in compiled code too.

A module's hooks cannot do that: compiled code does not notice one that is added after its first call.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakMethod, finalize

import torch
from torch import Tensor

Listener = Callable[[Tensor, Tensor], None]

# By the address of a tap. A copy of a layer has a tap at another address, so no one listens to it.
_listeners: dict[int, WeakMethod[Listener]] = {}


def open_tap(method: Listener) -> Tensor:
    """A handle for `tapped`, through which `method(x, grad)` is called for as long as its object lives."""
    tap = torch.zeros(1, dtype=torch.int64, device="cpu")
    _listeners[tap.data_ptr()] = WeakMethod(method)
    finalize(tap.untyped_storage(), _listeners.pop, tap.data_ptr(), None)
    return tap


def tapped(tap: Tensor | None, x: Tensor, out: Tensor) -> Tensor:
    """`out`, which a layer made from `x`."""
    return out if tap is None or not out.requires_grad else _Tap.apply(out, x.detach(), tap)


@torch.library.custom_op("sparsecl_interop::report", mutates_args=())
def _report(grad: Tensor, x: Tensor, tap: Tensor) -> Tensor:
    """Returns a zero for the gradient to depend on, so that no compiler drops the call."""
    if (reference := _listeners.get(tap.data_ptr())) and (listener := reference()):
        listener(x, grad)
    return grad.new_zeros(())


_report.register_fake(lambda grad, x, tap: grad.new_empty(()))


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, x: Tensor, tap: Tensor) -> Tensor:
        ctx.save_for_backward(x, tap)
        return out.clone()  # a view could not be written to in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad + _report(grad.detach(), *ctx.saved_tensors), None, None
