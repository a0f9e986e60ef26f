"""One layer in its several forms, and the ways between them.

Weights are `(out, in, ...)` here, even for Hugging Face's `Conv1D`, which stores its own transposed.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune

from ..formats.bit_mask import BitMask
from ..formats.int8_weight import Int8Weight
from ..interop.layouts import Layout
from ..nn.parts import current
from ..nn.sparse import SparseLayer
from .kinds import LINEAR, PRUNABLE, Form, form_of, is_swapped, kind_of, transposed_linear_base

# Denser layers gain nothing from the sparse kernels, and are not swapped unasked.
DENSEST_SWAPPED = 0.6
SURELY_FASTER = 0.3  # where a method that is free to choose takes a sparse layer

_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
_CALL_HOOKS = [name for name in _MODULE_ATTRIBUTES if "forward" in name or "backward" in name]
_DENSE_STATE = {f"{name}{suffix}" for name in ("weight", "bias") for suffix in ("", "_orig", "_mask")}


class Origin(NamedTuple):
    """What a swapped-in layer remembers of the dense one, apart from its tensors."""

    kind: type[nn.Module]
    attributes: dict[str, Any]


def obstacle(layer: nn.Module) -> str | None:
    """Why a layer in another form would not do what this one does."""
    form, kind = form_of(layer) or "dense", kind_of(layer)
    base = transposed_linear_base(type(layer)) or (kind.dense if form == "dense" else kind.forms[form].cls)
    methods = ("forward", "_conv_forward")
    if any(
        name in vars(layer) or getattr(type(layer), name, None) is not getattr(base, name, None)
        for name in methods
    ):
        return "it has a forward of its own"
    if any(hasattr(parameter, "device_mesh") for parameter in layer.parameters()):
        return "it is sharded"
    if form != "dense":
        reparametrised = parametrize.is_parametrized(layer) or prune.is_pruned(layer)
        return "it is reparametrised" if reparametrised else None
    if getattr(layer, "max_norm", None) is not None:
        return "it renormalises its rows"
    held = {*layer._parameters, *layer._buffers, *layer._modules} - {"parametrizations"} - _DENSE_STATE
    steps = [step for steps in getattr(layer, "parametrizations", {}).values() for step in steps]
    if held or any(type(step).__name__ != "FakeSparsity" for step in steps):
        return "it has other state than a weight and a bias"
    weight = stored(layer, "weight")
    if (
        type(weight) is not nn.Parameter
        or not weight.is_floating_point()
        or weight.layout is not torch.strided
    ):
        return "its weight is not a plain floating-point parameter"
    return None


def stored(layer: Any, name: str) -> Any:
    """The parameter behind a layer's "weight" or "bias"."""
    if name == "weight" and is_swapped(layer):
        return layer._stored()
    if parametrize.is_parametrized(layer, name):
        return layer.parametrizations[name].original
    return getattr(layer, f"{name}_orig" if hasattr(layer, f"{name}_mask") else name)


def weight_shape(layer: Any) -> tuple[int, ...]:
    if is_swapped(layer):
        return layer.weight_shape
    return tuple(_oriented(stored(layer, "weight"), type(layer)).shape)


def layout_of(layer: Any) -> Layout:
    if is_swapped(layer):
        return layer._layout
    return Layout(weight_shape(layer), transposed=transposed_linear_base(type(layer)) is not None)


@torch.no_grad()
def effective_weight(layer: Any) -> Tensor:
    """The weight as the layer applies it: dense, with zeros for whatever is pruned."""
    if is_swapped(layer):
        return layer.to_dense().weight.detach()
    return _oriented(current(layer, "weight").detach(), type(layer))


def kept_weights(layer: Any) -> Tensor:
    """A bool mask: one of our layers' own, or a dense layer's non-zeros."""
    if isinstance(layer, SparseLayer):
        return layer.pattern.to_mask().view(layer.weight_shape)
    return (
        layer.mask.to_bool() if form_of(layer) in ("masked", "supermask") else effective_weight(layer).bool()
    )


def kept_count(layer: Any) -> int:
    if isinstance(layer, SparseLayer):
        return layer.pattern.nnz
    return int(kept_weights(layer).count_nonzero())


def density_of(layer: nn.Module) -> float:
    return kept_count(layer) / max(math.prod(weight_shape(layer)), 1)


def is_sparse_enough(layer: nn.Module, densest: float = DENSEST_SWAPPED) -> bool:
    # Pruning 40% rounds to a whole number of weights, perhaps to one more than 60%.
    return kept_count(layer) <= math.ceil(round(densest * math.prod(weight_shape(layer)), 6))


@torch.no_grad()
def converted(layer: nn.Module, form: str, mask: Tensor | BitMask | None = None) -> nn.Module:
    """A new layer in `form`, with the weights of `layer` that `mask` keeps. The two share their bias."""
    plain = as_plain(layer)
    return succeeding(
        layer, plain if form == "dense" else kind_of(layer).forms[form].cls.from_dense(plain, mask)
    )


def blank(layer: Any, form: str) -> nn.Module:
    """As `converted`, for a layer that is about to be loaded: no weight is read, so none need exist."""
    weight, kind = stored(layer, "weight"), kind_of(layer)
    cls, options, has_bias = Form(kind.dense) if form == "dense" else kind.forms[form]
    options = {**kind.arguments(layer, weight_shape(layer)), **options}
    options |= {"bias": layer.bias is not None} if has_bias else {}
    with torch.random.fork_rng([weight.device] if weight.is_cuda else []):
        return succeeding(
            layer,
            cls(
                **options,
                device=weight.device,
                dtype=layer.dtype if form_of(layer) == "int8" else weight.dtype,
            ),
        )


def quantized(layer: nn.Module, weight: Int8Weight) -> nn.Module:
    """A new layer with this weight. It has the same bias Parameter, which another module may hold too."""
    successor: Any = blank(layer, "int8")
    successor.set_weight(weight)
    if successor.bias is not None:
        bias = current(layer, "bias")
        successor.bias = bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias.detach())
    return successor


def _oriented(weight: Tensor, cls: type) -> Tensor:
    return weight.T if transposed_linear_base(cls) else weight


def _origin(layer: nn.Module) -> Origin | None:
    if is_swapped(layer):
        return getattr(layer, "_origin", None)
    attributes = {
        name: value for name, value in vars(layer).items() if name not in _MODULE_ATTRIBUTES | _DENSE_STATE
    }
    return Origin(parametrize.type_before_parametrizations(layer), attributes)


def _assembled(origin: Origin, weight: Tensor, bias: Tensor | None) -> nn.Module:
    """Without the constructor, whose arguments differ from class to class."""
    layer = object.__new__(origin.kind)
    nn.Module.__init__(layer)
    vars(layer).update(origin.attributes)
    layer.register_parameter("weight", nn.Parameter(weight))
    if not isinstance(layer, nn.Embedding):
        layer.register_parameter("bias", None if bias is None else nn.Parameter(bias))
    return layer


def as_plain(layer: Any) -> nn.Module:
    """As `from_dense` wants it: exactly its kind's class in `torch.nn`."""
    if is_swapped(layer):
        return layer.to_dense()
    weight = effective_weight(layer)
    sizes = {"out_features": weight.shape[0], "in_features": weight.shape[1]}
    attributes = sizes if kind_of(layer) is LINEAR else _origin(layer).attributes  # type: ignore[union-attr]
    return _assembled(Origin(kind_of(layer).dense, attributes), weight, current(layer, "bias"))


def succeeding(old: Any, new: Any) -> nn.Module:
    """Hands on all that a program can see of `old`, apart from its weight."""
    if (origin := _origin(old)) is not None:
        if not is_swapped(new):
            new = _assembled(
                origin, _oriented(new.weight.detach(), origin.kind).contiguous(), getattr(new, "bias", None)
            )
        else:
            new._origin, new._was_transposed = origin, transposed_linear_base(origin.kind) is not None
            vars(new).update(
                {name: value for name, value in origin.attributes.items() if not hasattr(new, name)}
            )
    if form_of(new) in PRUNABLE:
        if isinstance(old.bias, nn.Parameter):
            new.bias = old.bias
        for name in ("weight", "bias"):
            if stored(old, name) is not None:
                stored(new, name).requires_grad_(stored(old, name).requires_grad)
    return in_place_of(old, new)


def in_place_of(old: nn.Module, new: nn.Module) -> nn.Module:
    """Hands on the hooks and the mode."""
    # The very dicts, so that the hooks' handles still remove them.
    vars(new).update({name: getattr(old, name) for name in _CALL_HOOKS})
    if prune.is_pruned(old):
        hooks = old._forward_pre_hooks
        new._forward_pre_hooks = type(hooks)(
            (key, hook) for key, hook in hooks.items() if not isinstance(hook, prune.BasePruningMethod)
        )
    return new.train(old.training)
