"""Declares an op once, for eager calls, `torch.compile`, `torch.export` and `torch.func`."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .backend import backend_module

NAMESPACE = "sparsecl"
_LIBRARY = torch.library.Library(NAMESPACE, "DEF")
_ORDINARY = (Tensor, torch.nn.Parameter)


class Op:
    """A pure function of tensors, run by the function of the same name in a back end of `package`.

    The first argument, a tensor or a list of them, picks the back end. Arguments are positional. Outputs are
    new tensors with the strides that `fake` gives them. A back end may be called under autocast, so one that
    multiplies matrices with torch does so with `out=`.

    `save(ctx, inputs, output)` and `backward(ctx, *grads)` are those of `torch.autograd.Function`. An op
    without them is not differentiable.
    """

    def __init__(
        self,
        package: str,
        schema: str,
        fake: Callable[..., Any],
        save: Callable[..., None] | None = None,
        backward: Callable[..., Any] | None = None,
    ) -> None:
        self.package = package
        self.name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        self.overload = getattr(getattr(torch.ops, NAMESPACE), self.name).default
        self._implementations: dict[str, Callable[..., Any]] = {}
        _LIBRARY.impl(self.name, self._run, "CompositeExplicitAutograd")
        torch.library.register_fake(self.overload, _on_one_device(self.name, fake), lib=_LIBRARY)

        self._differentiable = save is not None and backward is not None
        if save is not None and backward is not None:
            torch.library.register_autograd(self.overload, backward, setup_context=save, lib=_LIBRARY)
            self._record, self._transform = self._autograd_functions(save, backward)

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.overload(*args)
        if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
            # `register_autograd` refuses `torch.func`, and would drop a tangent where this raises.
            return self._transform(*args) if self._differentiable else self.overload(*args)
        if (
            torch._C._len_torch_dispatch_stack()
            or torch._C._is_tracing()
            or torch.autograd._profiler_enabled()
        ):
            return self.overload(*args)

        # The dispatcher costs more than a small kernel, so ordinary tensors go round it.
        needs_grad = False
        for arg in args[0] if isinstance(args[0], list) else args:
            if isinstance(arg, Tensor):
                if (
                    type(arg) not in _ORDINARY
                    or arg.is_meta
                    or arg.is_neg()
                    or not torch._C._has_storage(arg)
                ):
                    return self.overload(*args)
                needs_grad = needs_grad or arg.requires_grad
        if not (needs_grad and torch.is_grad_enabled()):
            return self._run(*args)
        if self._differentiable:
            return self._record(*args)
        with torch.no_grad():
            return self._run(*args)

    def _run(self, *args: Any) -> Any:
        module = backend_module(args[0][0] if isinstance(args[0], list) else args[0])
        implementation = self._implementations.get(module)
        if implementation is None:
            implementation = getattr(import_module(f"{self.package}.{module}"), self.name)
            self._implementations[module] = implementation
        return implementation(*args)

    def _autograd_functions(
        self, save: Callable[..., None], backward: Callable[..., Any]
    ) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """Two, since the `setup_context` form that `torch.func` needs inspects its signature on each call."""

        def run_and_save(ctx: Any, *args: Any) -> Any:
            output = self._run(*args)
            save(ctx, args, output)
            return output

        def dispatch(*args: Any) -> Any:
            return self.overload(*args)

        def refuse_tangents(ctx: Any, *tangents: Any) -> None:
            raise NotImplementedError(f"{self.name} has no forward-mode derivative; use reverse mode")

        def function(**methods: Callable[..., Any]) -> Callable[..., Any]:
            methods |= {"backward": backward, "jvp": refuse_tangents}
            members = {name: staticmethod(method) for name, method in methods.items()}
            made: Any = type(self.name, (torch.autograd.Function,), {**members, "generate_vmap_rule": True})
            return made.apply

        return function(forward=run_and_save), function(forward=dispatch, setup_context=save)


def _on_one_device(name: str, fake: Callable[..., Any]) -> Callable[..., Any]:
    """One meta argument sends a call to the fake, which would hand back uninitialised memory."""

    def checked(*args: Any) -> Any:
        devices = {arg.device for arg in args if isinstance(arg, Tensor)}
        if len(devices) > 1:
            raise ValueError(f"{name} needs its tensors on one device; got {sorted(map(str, devices))}")
        return fake(*args)

    return checked


def new_like(tensor: Tensor) -> Tensor:
    """Uninitialised and contiguous, whatever the strides of `tensor`."""
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def without_repeats(grad: Tensor) -> Tensor:
    """`grad` made contiguous, or its one element where that is only broadcast, as after a sum."""
    return grad.contiguous() if any(grad.stride()) or not grad.numel() else grad.as_strided((), ())
