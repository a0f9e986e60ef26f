"""One layer in three forms, "dense", "masked" and "sparse", and the ways between them.

Weights are `(out, in, ...)` here, even for Hugging Face's `Conv1D`, which stores its own transposed.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune

from .. import nn as our
from ..formats.bit_mask import BitMask
from ..nn.masked import MaskedLayer
from ..nn.patterned import current
from ..nn.sparse import SparseLayer
from ..ops.sparse import gather_values, scatter_values

# Denser layers gain too little from the sparse kernels to be swapped unasked.
DENSEST_SWAPPED = 0.3

_LINEAR: dict[str, Any] = {"dense": nn.Linear, "masked": our.MaskedLinear, "sparse": our.SparseLinear}
_CONVOLUTION: dict[str, Any] = {"dense": nn.Conv2d, "masked": our.MaskedConv2d, "sparse": our.SparseConv2d}

_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
_CALL_HOOKS = [name for name in _MODULE_ATTRIBUTES if "forward" in name or "backward" in name]
_DENSE_STATE = {f"{name}{suffix}" for name in ("weight", "bias") for suffix in ("", "_orig", "_mask")}


class Origin(NamedTuple):
    """What a swapped-in layer remembers of the dense one, apart from its tensors."""

    kind: type[nn.Module]
    attributes: dict[str, Any]


def form_of(layer: nn.Module) -> str | None:
    """None for a module that is no linear or convolutional layer."""
    for form in _LINEAR:
        if isinstance(layer, (_LINEAR[form], _CONVOLUTION[form])):
            return form
    return "dense" if _conv1d_base(type(layer)) else None


def obstacle(layer: nn.Module) -> str | None:
    """Why a layer in another form would not do what this one does."""
    form = form_of(layer)
    base = _conv1d_base(type(layer)) or _family(layer)[form or "dense"]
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
    if name == "weight" and isinstance(layer, SparseLayer):
        return layer.values
    if parametrize.is_parametrized(layer, name):
        return layer.parametrizations[name].original
    return getattr(layer, f"{name}_orig" if hasattr(layer, f"{name}_mask") else name)


def weight_shape(layer: Any) -> tuple[int, ...]:
    if form_of(layer) != "dense":
        return layer.weight_shape
    return tuple(_oriented(stored(layer, "weight"), type(layer)).shape)


@torch.no_grad()
def effective_weight(layer: Any) -> Tensor:
    """The weight as the layer applies it: dense, with zeros for whatever is pruned."""
    if form_of(layer) != "dense":
        return layer.to_dense().weight.detach()
    return _oriented(current(layer, "weight").detach(), type(layer))


def kept_weights(layer: Any) -> Tensor:
    """A bool mask: one of our layers' own, or a dense layer's non-zeros."""
    if isinstance(layer, SparseLayer):
        return layer.pattern.to_mask().view(layer.weight_shape)
    return layer.mask.to_bool() if isinstance(layer, MaskedLayer) else effective_weight(layer).bool()


def is_sparse_enough(mask: Tensor) -> bool:
    # Pruning 70% rounds to a whole number of weights, perhaps to one more than 30%.
    return int(mask.count_nonzero()) <= math.ceil(round(DENSEST_SWAPPED * mask.numel(), 6))


@torch.no_grad()
def converted(layer: nn.Module, form: str, mask: Tensor | BitMask | None = None) -> nn.Module:
    """A new layer in `form`, with the weights of `layer` that `mask` keeps. The two share their bias."""
    plain = _plain(layer)
    return _succeeding(layer, plain if form == "dense" else _family(layer)[form].from_dense(plain, mask))


def relaid(tensor: Tensor, old: Any, new: Any) -> Tensor:
    """A tensor that is laid out as the stored weight of `old`, as that of `new`. New entries are zero."""
    if isinstance(old, SparseLayer):
        tensor = scatter_values(tensor, old.crow, old.col, old.matrix_shape[1]).view(old.weight_shape)
    tensor = _oriented(tensor, type(old))
    if isinstance(new, SparseLayer):
        return gather_values(tensor.flatten(1), new.crow, new.col)
    return torch.empty_like(stored(new, "weight"), dtype=tensor.dtype).copy_(_oriented(tensor, type(new)))


def blank(layer: Any, form: str) -> nn.Module:
    """As `converted`, for a layer that is about to be loaded: no weight is read, so none need exist."""
    weight, family = stored(layer, "weight"), _family(layer)
    shape = weight_shape(layer)
    options = {"bias": layer.bias is not None, "device": weight.device, "dtype": weight.dtype}
    if family is _CONVOLUTION:
        geometry = ("kernel_size", "stride", "padding", "dilation", "groups", "padding_mode")
        options |= {name: getattr(layer, name) for name in geometry}
    if form == "sparse":
        options["density"] = 0
    with torch.random.fork_rng([weight.device] if weight.is_cuda else []):
        return _succeeding(layer, family[form](shape[1] * options.get("groups", 1), shape[0], **options))


def _family(layer: nn.Module) -> dict[str, Any]:
    return _CONVOLUTION if isinstance(layer, tuple(_CONVOLUTION.values())) else _LINEAR


def _conv1d_base(kind: type) -> type | None:
    """Known by name, so that `transformers` need not be installed."""
    for base in kind.__mro__:
        if base.__name__ == "Conv1D" and base.__module__.startswith("transformers."):
            return base
    return None


def _oriented(weight: Tensor, kind: type) -> Tensor:
    return weight.T if _conv1d_base(kind) else weight


def _origin(layer: nn.Module) -> Origin | None:
    if form_of(layer) != "dense":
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
    layer.register_parameter("bias", None if bias is None else nn.Parameter(bias))
    return layer


def _plain(layer: Any) -> nn.Module:
    """As `from_dense` wants it: exactly an `nn.Linear` or an `nn.Conv2d`."""
    if form_of(layer) != "dense":
        return layer.to_dense()
    weight = effective_weight(layer)
    sizes = {"out_features": weight.shape[0], "in_features": weight.shape[1]}
    attributes = sizes if _family(layer) is _LINEAR else _origin(layer).attributes  # type: ignore[union-attr]
    return _assembled(Origin(_family(layer)["dense"], attributes), weight, current(layer, "bias"))


def _succeeding(old: Any, new: Any) -> nn.Module:
    """Hands on all that a program can see of `old`, apart from its weight."""
    if (origin := _origin(old)) is not None:
        if form_of(new) == "dense":
            new = _assembled(origin, _oriented(new.weight.detach(), origin.kind).contiguous(), new.bias)
        else:
            new._origin = origin
            vars(new).update(
                {name: value for name, value in origin.attributes.items() if not hasattr(new, name)}
            )
    if isinstance(old.bias, nn.Parameter):
        new.bias = old.bias
    for name in ("weight", "bias"):
        if stored(old, name) is not None:
            stored(new, name).requires_grad_(stored(old, name).requires_grad)
    # The very dicts, so that the hooks' handles still remove them.
    vars(new).update({name: getattr(old, name) for name in _CALL_HOOKS})
    if prune.is_pruned(old):
        hooks = old._forward_pre_hooks
        new._forward_pre_hooks = type(hooks)(
            (key, hook) for key, hook in hooks.items() if not isinstance(hook, prune.BasePruningMethod)
        )
    return new.train(old.training)
