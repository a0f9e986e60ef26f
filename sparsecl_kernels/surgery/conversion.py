"""Swaps dense layers for ones with parameters of their own, such as gated and Bayesian layers."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from .calling import Model
from .kinds import is_dense
from .layers import in_place_of
from .swap import replace
from .tree import Filter, choose


def convertible(model: nn.Module, filter_fn: Filter | None, caller: str) -> dict[str, Any]:
    """By name, the dense `Linear` and `Conv2d` layers. A warning names any others that were asked for."""
    choice = choose(model, filter_fn)
    layers = {choice.names[layer]: layer for layer in choice.layers if is_dense(layer)}
    if not layers:
        raise ValueError("model must hold a torch.nn.Linear or torch.nn.Conv2d that can be swapped")
    choice.skipped.update(
        {each: "it is no dense Linear or Conv2d" for each in choice.layers if not is_dense(each)}
    )
    choice.warn_of_the_rest(caller)
    return layers


def convert_(model: Model, successors: Mapping[Any, nn.Module]) -> Model:
    replace(model, {old: in_place_of(old, new) for old, new in successors.items()})
    return model
