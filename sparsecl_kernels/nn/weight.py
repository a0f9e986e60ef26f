"""The `weight` of a layer that does not store the weight that it applies."""

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor, nn

from ..interop.layouts import Layout, relaid
from ..interop.parameters import Move, announce, layers
from ..runtime.checks import check_tensor
from ..runtime.op import is_transformed
from ..runtime.torch_compat import (
    is_tracing,
    make_wrapper_subclass,
    tree_leaves,
    tree_map_only,
    version_of,
    without_subclasses,
)
from .patterned import PatternedLayer

_METADATA = frozenset(
    {"shape", "size", "ndim", "dim", "ndimension", "numel", "nelement", "stride", "is_contiguous", "__len__"}
    | {"dtype", "itemsize", "element_size", "nbytes", "is_floating_point", "is_complex", "is_quantized"}
    | {"device", "get_device", "is_cpu", "is_cuda", "is_meta", "layout", "is_sparse", "is_nested"}
    | {"requires_grad", "requires_grad_", "is_leaf", "grad_fn", "grad", "__hash__"}
    | {"new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"}
)
_OF_THE_PARAMETER = {"grad", "requires_grad_", "register_hook", "register_post_accumulate_grad_hook"}
_WRITERS = {
    "__setitem__",
    "__iadd__",
    "__isub__",
    "__imul__",
    "__itruediv__",
    "__ipow__",
    "broadcast",
    "all_reduce",
}
PLACEHOLDER_SHAPE = (1,)


_lazy_weights: WeakValueDictionary[int, "LazyWeight"] = WeakValueDictionary()


class WeightedLayer(PatternedLayer):
    """A layer that stands in for a dense one, and whose parents may read or write its `weight`.

    Its state dict has a `weight` of one element, so that a dense layer refuses that dict, even with
    `strict=False`, and is never left with its random weights.
    """

    _STORED: str  # the name of the tensor that holds the weights
    _was_transposed = False  # in the dense layer that it replaced
    _SETTINGS: tuple[str, ...] = ()  # attributes that a file keeps beside the state dict

    def __init__(self, weight_shape: Sequence[int]) -> None:
        super().__init__(weight_shape)
        layers.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        layers.add(self)

    @property
    def weight(self) -> Tensor:
        """The weight that the layer applies, in the dense layer's shape, with zeros for the absent entries.

        It is built when it is read, and gradients flow through it. Writes reach the kept entries, and raise
        if they would be lost.
        """
        if torch.compiler.is_compiling() or is_transformed() or is_tracing():
            return self._applied_weight()
        trained = [each for name, each in self._parameters.items() if name != "bias" and each is not None]
        if torch.is_grad_enabled() and any(each.requires_grad for each in trained):
            return _Differentiable.apply(self, *trained)
        return LazyWeight.of(self, any(each.requires_grad for each in trained))

    @weight.setter
    def weight(self, value: Tensor) -> None:
        check_tensor("weight", value)
        is_own = isinstance(value, LazyWeight) and value._layer is self
        if value.shape != PLACEHOLDER_SHAPE and not is_own:  # `functional_call` sets both of those
            self._assign(value)

    @property
    def _layout(self) -> Layout:
        return Layout(self.weight_shape)

    @property
    def _dense_layout(self) -> Layout:
        return Layout(self.weight_shape, transposed=self._was_transposed)

    def _stored(self) -> Tensor:
        return getattr(self, self._STORED)

    def _applied_weight(self) -> Tensor:
        raise NotImplementedError

    def _kept_part(self, weight: Tensor) -> Tensor:
        """The stored tensor, as it would be with the kept entries of `weight`."""
        raise NotImplementedError

    def _is_kept(self) -> Tensor:
        raise NotImplementedError

    def _check_fits(self, weight: Tensor, *, whole: bool) -> None:
        """With `whole`, nothing of `weight` may be lost."""
        if weight.shape != self.weight_shape:
            raise ValueError(f"weight must have shape {self.weight_shape}; got {tuple(weight.shape)}")
        if whole and weight.detach().to(self._device).masked_fill(self._is_kept(), 0).any():
            raise ValueError(
                f"this write to a {type(self).__name__}'s weight would be lost where the layer has no "
                f"weights. Write to its `{self._STORED}` or, to merge an adapter, call sk.densify_ first"
            )

    @torch.no_grad()
    def _write(self, weight: Tensor, *, whole: bool) -> None:
        self._check_fits(weight, whole=whole)
        self._stored().copy_(self._kept_part(weight.to(self._stored())))

    def __setattr__(self, name: str, value: Any) -> None:
        """`Module` would register a Parameter under this name, and never reach the setter."""
        (object.__setattr__ if name == "weight" else PatternedLayer.__setattr__)(self, name, value)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if isinstance(param, WeightView):
            raise TypeError(f"a {type(self).__name__}'s weight is no parameter; use its `{self._STORED}`")
        super().register_parameter(name, param)

    def _parameter_in(self, weight: Tensor) -> Tensor | None:
        """The Parameter to share, if assigning `weight` ties this layer to another."""
        other = weight._layer if isinstance(weight, LazyWeight) else None
        if other is None or not isinstance(other._stored(), nn.Parameter):
            return None
        if type(other) is not type(self) or not self._is_own(other._structure):
            raise ValueError(
                "only layers of one class and pattern can share a weight; assign its clone() to copy it"
            )
        return other._stored()

    def _assign(self, weight: Tensor) -> None:
        """As in a dense layer, a `weight` that was read earlier keeps the old values, and can be put back."""
        shared, former = self._parameter_in(weight), copy.copy(self)
        layers.discard(former)
        former._parameters, former._buffers = dict(self._parameters), dict(self._buffers)
        if shared is None:
            table: Any = former._parameters if self._STORED in self._parameters else former._buffers
            table[self._STORED] = self._stored().detach().clone()
            self._write(weight, whole=True)
        else:
            setattr(self, self._STORED, shared)
        for each in list(_lazy_weights.values()):
            each._layer = former if each._layer is self else each._layer

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "weight"] = self.fingerprint.new_zeros(PLACEHOLDER_SHAPE)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        weight = state.pop(prefix + "weight", None)
        if weight is not None:
            check_tensor(f"the state {prefix + 'weight'!r}", weight)
        if weight is not None and weight.shape != PLACEHOLDER_SHAPE:
            state.setdefault(prefix + self._STORED, weight)  # a dense layer's, or one of format 1
        super()._load_from_state_dict(state, prefix, *rest)
        layout = self._layout
        announce({self._stored(): Move(layout, layout, lambda tensor: tensor, loaded=True)})


class WeightView(Tensor):
    """Shares memory with `_whole`, a dense copy of a layer's weight, and hands writes on to the layer."""

    _layer: Any
    _whole: Tensor
    _seen: int  # the version of the stored weights from which `_whole` was built

    @property
    def _is_param(self) -> bool:
        """torch's mark of a Parameter of another class. A dense layer's weight is one."""
        return True

    @_is_param.setter
    def _is_param(self, _: bool) -> None:
        """`nn.Parameter(weight.detach())` sets it, and wants a Parameter of its own."""
        vars(self).clear()
        self.__class__ = nn.Parameter  # type: ignore[assignment]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (torch.autograd.grad, torch.autograd.backward):
            return _call(function, *tree_map_only(LazyWeight, LazyWeight._parameter, (args, kwargs)))
        name, accessor = _name_of(function), getattr(function, "__name__", "")
        if args and isinstance(args[0], LazyWeight) and (name in _OF_THE_PARAMETER or accessor == "__set__"):
            return args[0]._pass_on(name, function, args[1:], kwargs)
        if name in _METADATA:
            with without_subclasses():
                return function(*args, **kwargs)
        return _call(Tensor.detach if (name, accessor) == ("data", "__get__") else function, args, kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._opened(False)[0].detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)

    def _opened(self, to_write: bool) -> tuple[Tensor, Tensor]:
        """A plain tensor with these values, and the whole weight whose memory it shares."""
        version = version_of(self._layer._stored())
        if to_write or version != self._seen:  # the layer may have trained since
            with torch.no_grad():
                self._whole.copy_(self._layer._applied_weight())
            self._seen = version
        with without_subclasses():
            return self.as_subclass(Tensor), self._whole


class LazyWeight(WeightView):
    """Knows its shape, dtype and device, and holds no values."""

    @staticmethod
    def of(layer: Any, requires_grad: bool, dtype: torch.dtype | None = None) -> "LazyWeight":
        like = layer._stored()
        options = {"dtype": dtype or like.dtype, "device": like.device, "requires_grad": requires_grad}
        weight = make_wrapper_subclass(LazyWeight, layer.weight_shape, **options)
        weight._layer, _lazy_weights[id(weight)] = layer, weight
        return weight

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For the few calls that skip `__torch_function__`, such as `torch.tensor`."""
        with torch.no_grad():
            args, kwargs = tree_map_only(
                cls, lambda each: each._layer._applied_weight(), (args, kwargs or {})
            )
            return function(*args, **kwargs)

    def _opened(self, to_write: bool) -> tuple[Tensor, Tensor]:
        weight = self._layer._applied_weight()
        return weight, weight.detach()

    def _parameter(self) -> Tensor:
        """To differentiate by, where there is one of this shape."""
        stored = self._layer._stored()
        return stored if stored.shape == self.shape and stored.requires_grad else self

    def _pass_on(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Gradients, and whether there are any, belong to the parameter."""
        layer, stored = self._layer, self._layer._stored()
        if name == "data":
            if args[0].dtype is not self.dtype:
                raise TypeError(f"cast a {type(layer).__name__} with its `to`, and not through `weight.data`")
            return layer._write(args[0], whole=True)
        if (
            stored.shape == self.shape
            or name.startswith("requires_grad")
            or (name == "grad" and args == (None,))
        ):
            result = function(stored, *args, **kwargs)
            return self if result is stored else result
        if name == "grad" and not args:
            return (
                None
                if stored.grad is None
                else _view_of(_Gradient(layer), _Gradient(layer)._applied_weight())
            )
        raise TypeError(
            f"a {type(layer).__name__}'s weight is no parameter; use `{name}` of its `{layer._STORED}`"
        )


class _Gradient:
    """Stands in for the layer behind a view of its gradient."""

    def __init__(self, layer: WeightedLayer) -> None:
        self.grad: Any = layer._stored().grad
        self.layout, self.dense = layer._layout, Layout(layer.weight_shape)

    def _stored(self) -> Tensor:
        return self.grad

    def _applied_weight(self) -> Tensor:
        return relaid(self.grad, self.layout, self.dense)

    def _write(self, grad: Tensor, *, whole: bool) -> None:
        self.grad.copy_(relaid(grad, self.dense, self.layout))


def _view_of(layer: Any, tensor: Tensor, whole: Tensor | None = None) -> WeightView:
    view = tensor.as_subclass(WeightView)
    view._layer, view._whole, view._seen = (
        layer,
        tensor if whole is None else whole,
        version_of(layer._stored()),
    )
    return view


class _Differentiable(torch.autograd.Function):
    """Gives a lazy weight its gradient where it is used unbuilt, as by another autograd function."""

    @staticmethod
    def forward(ctx: Any, layer: WeightedLayer, *parameters: nn.Parameter) -> Tensor:
        ctx.layer, ctx.parameters = layer, parameters
        return LazyWeight.of(layer, False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        again = torch.is_grad_enabled()
        with torch.enable_grad():
            return None, *torch.autograd.grad(
                ctx.layer._applied_weight(), ctx.parameters, grad, create_graph=again
            )


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return function.__self__.__name__ if name in ("__get__", "__set__") else name.partition(".")[0]


def _call(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls `function` on plain tensors, and hands on what it writes to a weight."""
    name = _name_of(function)
    in_place = name in _WRITERS or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace")
    target = (args[0] if args else kwargs.get("tensor")) if in_place else kwargs.get("out")
    written = [each for each in tree_leaves(target) if isinstance(each, WeightView)]

    given = tree_leaves((args, kwargs))
    weights = {id(each): each for each in given if isinstance(each, WeightView)}
    opened = {key: each._opened(any(each is one for one in written)) for key, each in weights.items()}
    for each in written:  # as a leaf, so that torch refuses the writes that it refuses to a parameter
        plain, whole = opened[id(each)]
        opened[id(each)] = plain.detach().requires_grad_(each.requires_grad), whole
    args, kwargs = tree_map_only(WeightView, lambda each: opened[id(each)][0], (args, kwargs))
    result = function(*args, **kwargs)

    # An initialiser or a scalar is meant for the weights that exist. Another tensor's values must all fit.
    from_tensors = sum(isinstance(each, Tensor) and each.dim() > 0 for each in given) > len(written)
    for each in written:
        each._layer._write(opened[id(each)][1], whole=from_tensors and not _is_initialising())
    if isinstance(result, np.ndarray):
        result.flags.writeable = False

    def linked(tensor: Tensor) -> Tensor:
        for key, (plain, whole) in opened.items():
            if tensor is plain and written:
                return weights[key]
            if type(tensor) is Tensor and tensor.layout is torch.strided and _share_memory(tensor, whole):
                return _view_of(weights[key]._layer, tensor, whole)
        return tensor

    return tree_map_only(Tensor, linked, result)


def _is_initialising() -> bool:
    """Some of `torch.nn.init` draws its values apart and copies them in, with no other sign of what it is."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals is not vars(nn.init):
        frame = frame.f_back
    return frame is not None


def _share_memory(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage() is second.untyped_storage()
