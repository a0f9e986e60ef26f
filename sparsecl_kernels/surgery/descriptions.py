"""What a file says of a model's swapped layers, and the layers that a fresh model needs to load it."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from .kinds import form_of, is_swapped, kind_of
from .layers import blank, obstacle, weight_shape
from .tree import named_layers

FORMAT_VERSION = 2

Description = dict[str, Any]


def describe_layers(model: nn.Module) -> dict[str, Description]:
    """By name: each layer that is not dense."""
    return {
        names[0]: {"form": form_of(layer), "shape": list(weight_shape(layer))}
        | {name: getattr(layer, name) for name in layer._SETTINGS}  # type: ignore[union-attr]
        for layer, names in named_layers(model, None).items()
        if is_swapped(layer)
    }


def tied_layers(model: nn.Module) -> dict[str, str]:
    """By name: each int8 layer that shares its weight with an earlier one, and that one."""
    ties, first_names = {}, dict[int, str]()
    for layer, (name, *_) in named_layers(model, ("int8",)).items():
        if (source := first_names.setdefault(id(layer._stored()), name)) != name:  # type: ignore[operator]
            ties[name] = source
    return ties


def fitted(layer: Any, name: str, description: Mapping[str, Any]) -> nn.Module:
    """`layer` if it has the described form, or else a blank one in that form."""
    form, shape = description["form"], list(weight_shape(layer)) if "shape" in description else None
    if shape != description.get("shape"):
        raise ValueError(f"{name!r} has a weight of shape {shape}, and {description['shape']} in the file")
    if form != "dense" and form not in kind_of(layer).forms:
        raise ValueError(f"{name!r} is {form!r} in the file, which is no form of a {type(layer).__name__}")
    if form_of(layer) != form:
        if reason := obstacle(layer):
            raise ValueError(f"{name!r} is {form} in the file, and cannot be swapped: {reason}")
        layer = blank(layer, form)
    for setting in getattr(layer, "_SETTINGS", ()):
        setattr(layer, setting, description[setting])
    return layer
