"""Declares an op once, for eager calls, `torch.compile`, `torch.export` and `torch.func`."""

from collections.abc import Callable, Iterable
from importlib import import_module
from itertools import compress
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import Function
from torch.compiler import is_compiling

from .backend import backend_module
from .gpu.graphs import keep_for_graph
from .torch_compat import (
    HAS_DISPATCH_KEYS,
    DispatchKey,
    DispatchKeySet,
    any_requires_grad,
    are_transforms_active,
    is_tracing,
    may_carry_tangents,
    may_intercept_ops,
    may_profile,
    without_dynamo,
)

NAMESPACE = "sparsecl"
ARGUMENTS: dict[str, list[str]] = {}  # by op: their names
_LIBRARY = torch.library.Library(NAMESPACE, "DEF")
_ORDINARY = (Tensor, torch.nn.Parameter)
OPS: dict[str, "Op"] = {}


class Op:
    """A pure function of tensors, run by the function of the same name in a back end of `package`.

    The first argument, a tensor or a list of them, picks the back end. Arguments are positional. Outputs are
    new tensors with the strides that `fake` gives them. A back end may be called under autocast, so one that
    multiplies matrices with torch does so with `out=`.

    `save(ctx, inputs, output)` and `backward(ctx, *grads)` are those of `torch.autograd.Function`. An op
    without them is not differentiable. An op whose outputs' sizes depend on its inputs' values is `dynamic`.
    One that maps each sample of its first argument to one of its output is `by_sample`, and `vmap` then makes
    one call of it in place of a loop.
    """

    def __init__(
        self,
        package: str,
        schema: str,
        fake: Callable[..., Any],
        save: Callable[..., None] | None = None,
        backward: Callable[..., Any] | None = None,
        dynamic: bool = False,
        by_sample: bool = False,
    ) -> None:
        self.package = package
        self.name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        self.overload = getattr(getattr(torch.ops, NAMESPACE), self.name).default
        OPS[self.name] = self
        self._implementations: dict[str, Callable[..., Any]] = {}
        # `torch.compile` may break its graph at a dynamic op, and would then trace the back end.
        self._dispatched = without_dynamo(lambda *args: self._run(*args)) if dynamic else self._run
        _LIBRARY.impl(self.name, self._dispatched, "CompositeExplicitAutograd")
        torch.library.register_fake(self.overload, _on_one_device(self.name, fake), lib=_LIBRARY)
        if by_sample:
            torch.library.register_vmap(self.overload, self._mapped, lib=_LIBRARY)

        declared = schema[schema.index("(") + 1 : schema.index(")")].split(", ")
        kinds, ARGUMENTS[self.name] = ([each.split()[part] for each in declared] for part in (0, 1))
        self._is_tensor = [kind in ("Tensor", "Tensor?") for kind in kinds]
        self._takes_list = kinds[0] == "Tensor[]"

        self._differentiable = save is not None and backward is not None
        if save is not None and backward is not None:
            torch.library.register_autograd(self.overload, backward, setup_context=save, lib=_LIBRARY)
            self._record, self._transform = self._autograd_functions(save, backward)
            for device_key in ("CPU", "CUDA") if HAS_DISPATCH_KEYS else ():
                self._shorten_dispatch(device_key)

    def __call__(self, *args: Any) -> Any:
        if is_compiling():
            return self.overload(*args)
        if is_transformed():
            # `register_autograd` refuses `torch.func`, and would drop a tangent where this raises.
            return self._transform(*args) if self._differentiable else self.overload(*args)
        if may_intercept_ops() or is_tracing() or may_profile():
            return self.overload(*args)

        # The dispatcher costs more than a small kernel, so ordinary tensors go round it.
        if not _are_ordinary(args[0] if self._takes_list else compress(args, self._is_tensor)):
            return self.overload(*args)
        if not (is_grad_enabled() and any_requires_grad(*args)):
            return self._run(*args)
        if self._differentiable:
            return self._record(*args)
        with torch.no_grad():
            return self._run(*args)

    def _mapped(self, info: Any, dims: tuple[Any, ...], *args: Any) -> tuple[Tensor, int]:
        stacks = {
            place: args[place].movedim(dim, 0) for place, dim in enumerate(dims) if isinstance(dim, int)
        }
        if stacks.keys() == {0}:
            x = stacks[0]
            if x.dim() == 2:
                return self.overload(x, *args[1:]), 0
            return self.overload(x.flatten(0, 1), *args[1:]).unflatten(0, x.shape[:2]), 0
        calls = (
            [stacks[place][index] if place in stacks else arg for place, arg in enumerate(args)]
            for index in range(info.batch_size)
        )
        return torch.stack([self.overload(*call) for call in calls]), 0

    def _shorten_dispatch(self, device_key: str) -> None:
        """Compiled graphs call the op with no gradient to record, and need not be dispatched again."""
        key = f"Autograd{device_key}"
        general = torch.library.get_kernel(self.overload, key)
        nothing_else = DispatchKeySet(getattr(DispatchKey, device_key)).add(getattr(DispatchKey, key))

        def kernel(keys: Any, *args: Any) -> Any:
            if keys == nothing_else and not is_grad_enabled():
                return self._dispatched(*args)
            return general.call_boxed(keys, *args)

        _LIBRARY.impl(self.name, kernel, key, with_keyset=True)

    def _run(self, *args: Any) -> Any:
        lead = args[0][0] if self._takes_list else args[0]
        if lead.is_cuda and torch.cuda.is_current_stream_capturing():
            keep_for_graph(args)
        module = backend_module(lead)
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

        def function(**methods: Callable[..., Any]) -> Any:
            methods |= {"backward": backward, "jvp": refuse_tangents}
            members = {name: staticmethod(method) for name, method in methods.items()}
            return type(self.name, (Function,), {**members, "generate_vmap_rule": True})

        # `Function.apply` adds only what `torch.func` needs to its base's.
        record = super(Function, function(forward=run_and_save)).apply  # type: ignore[misc]
        return record, function(forward=dispatch, setup_context=save).apply


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work. Not for compiled code."""
    return are_transforms_active() or may_carry_tangents()


def is_plain_inference(*tensors: Tensor | None) -> bool:
    """Whether nothing records or watches a call on these tensors, so that it need not go through an `Op`."""
    if is_compiling() or is_transformed() or may_intercept_ops() or is_tracing() or may_profile():
        return False
    return _are_ordinary(tensors) and not (is_grad_enabled() and any_requires_grad(*tensors))


def _are_ordinary(tensors: Iterable[Tensor | None]) -> bool:
    """Whether their memory holds their values. Meta tensors have no address, and batched ones raise."""
    try:
        for each in tensors:
            if each is not None and (type(each) not in _ORDINARY or not each.data_ptr() or each.is_neg()):
                return False
    except RuntimeError:
        return False
    return True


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
