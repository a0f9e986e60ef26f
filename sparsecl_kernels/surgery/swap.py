"""Puts new layers in a model, in the place of old ones whose Parameters they inherit."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..interop.layouts import Layout
from ..interop.optimizers import settle_optimizers
from ..interop.parameters import Move, announce, relay_
from ..nn.parts import mode_of
from .encoders import adapt_encoders
from .kinds import PRUNABLE, form_of, transposed_linear_base
from .layers import layout_of, stored
from .pretrained import adapt_pretrained


def swap_(model: nn.Module, successors: Mapping[nn.Module, nn.Module], *, loaded: bool = False) -> None:
    """Each Parameter stays the same object, so optimisers and lists of parameters carry on.

    Gradients, optimisers' state and importances follow the weights that are kept. An old layer that the
    caller still holds stays whole, on new Parameters. With `loaded`, the new layers come from a checkpoint.
    """
    moves: dict[Tensor, Move] = {}
    if not loaded:
        settle_optimizers()
    with mode_of(model), torch.no_grad():
        for old, new in successors.items():
            if old is not new and form_of(old) in PRUNABLE and form_of(new) in PRUNABLE:
                moves |= _inherit(
                    old, new, "weight", Move.between(layout_of(old), layout_of(new), loaded=loaded)
                )
                if new.bias is not None:
                    same = Layout(tuple(new.bias.shape))  # type: ignore[arg-type]
                    _inherit(old, new, "bias", Move.between(same, same))
    replace(model, successors)
    announce(moves)


def replace(model: nn.Module, successors: Mapping[nn.Module, nn.Module]) -> None:
    """For modules that inherit nothing."""
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if child is not None and child in successors:
                parent._modules[name] = successors[child]
                if name == "base_layer":
                    _tell_adapters(parent, transposed_linear_base(type(successors[child])) is not None)
    adapt_encoders(model)
    adapt_pretrained(model)


def _tell_adapters(holder: nn.Module, transposed: bool) -> None:
    """PEFT notes how a weight lies when it attaches an adapter."""
    for module in holder.modules():
        if "fan_in_fan_out" in vars(module):
            vars(module)["fan_in_fan_out"] = transposed


def _inherit(old: nn.Module, new: nn.Module, name: str, move: Move) -> dict[Tensor, Move]:
    parameter, heir = stored(old, name), stored(new, name)
    if parameter is heir or parameter.is_meta != heir.is_meta:
        return {}
    _rebind(old, parameter, nn.Parameter(parameter.detach(), parameter.requires_grad))
    relay_(parameter, heir, move)
    _rebind(new, heir, parameter)
    return {parameter: move}


def _rebind(layer: nn.Module, old: Any, new: nn.Parameter) -> None:
    for module in layer.modules():  # a parametrisation keeps the original in a child
        module._parameters.update({name: new for name, each in module._parameters.items() if each is old})
