"""Edge-popup and Piggyback: an ordinary model, turned into one that learns only masks."""

from collections.abc import Callable
from typing import Any

from torch import nn

from ...nn.parts import mode_of
from ...runtime.checks import check_fraction
from ...surgery.kinds import kind_of
from ...surgery.layers import as_plain, stored, succeeding, weight_shape
from ...surgery.swap import replace
from ...surgery.tree import choose
from ..pruning.ranking import Filter, Model


def edge_popup_(model: Model, density: float | None = 0.5, *, filter_fn: Filter | None = None) -> Model:
    """Edge-popup (Ramanujan et al., 2020), in place: looks for a subnetwork among random weights.

    Linear and convolutional layers become seeded supermask layers of that density, with no bias, and every
    other parameter is frozen. Layers that `filter_fn(module, name)` refuses train as before. With
    `density=None` a mask keeps the scores that are not negative, as `SupSup`'s usually do.
    """
    if density is not None:
        check_fraction("density", density)

    def seeded(layer: Any) -> nn.Module:
        kind, weight = kind_of(layer), stored(layer, "weight")
        options = {"density": density, "device": weight.device, "dtype": weight.dtype}
        return kind.forms["supermask"].cls(**kind.arguments(layer, weight_shape(layer)), **options)

    return _swap("edge_popup_", model, seeded, filter_fn)


def piggyback_(model: Model, *, filter_fn: Filter | None = None) -> Model:
    """Piggyback (Mallya et al., 2018), in place: masks over a pretrained model, which start with all kept.

    Every other parameter is frozen. Layers that `filter_fn(module, name)` refuses, such as a head, train as
    before. Wrap the result in `SupSup` to keep a mask, a head and normalisation statistics for each task.
    """

    def masked(layer: Any) -> nn.Module:
        return kind_of(layer).forms["supermask"].cls.from_dense(as_plain(layer))

    return _swap("piggyback_", model, masked, filter_fn)


def _swap(caller: str, model: Model, convert: Callable[[Any], nn.Module], filter_fn: Filter | None) -> Model:
    """Layers that cannot be swapped, such as tied ones, are frozen with the rest."""
    choice = choose(model, filter_fn)
    layers = [layer for layer in choice.layers if "supermask" in kind_of(layer).forms]
    if not layers:
        raise ValueError("model must hold a torch.nn.Linear or torch.nn.Conv2d that can be swapped")
    with mode_of(model):
        successors = {layer: succeeding(layer, convert(layer)) for layer in layers}
    choice.warn_of_the_rest(caller)
    spared = {parameter for layer in choice.refused for parameter in layer.parameters()}
    for parameter in set(model.parameters()) - spared:
        parameter.requires_grad_(False)
    replace(model, successors)
    return model
