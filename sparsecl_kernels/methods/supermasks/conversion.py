"""Edge-popup and Piggyback: an ordinary model, turned into one that learns only masks."""

from collections.abc import Callable
from typing import Any

from torch import nn

from ...nn.convolution import convolution_settings
from ...nn.supermask import SupermaskConv2d, SupermaskLinear
from ...runtime.checks import check_callable, check_fraction, check_module
from ...surgery.tree import named_layers, obstacles, replace
from ..pruning.ranking import Filter, Model


def edge_popup_(model: Model, density: float = 0.5, *, filter_fn: Filter | None = None) -> Model:
    """Edge-popup (Ramanujan et al., 2020), in place: looks for a subnetwork among random weights.

    Linear and convolutional layers become seeded supermask layers of that density, with no bias, and every
    other parameter is frozen. Layers that `filter_fn(module, name)` refuses train as before.
    """
    check_fraction("density", density)

    def seeded(layer: Any) -> nn.Module:
        options = {"density": density, "device": layer.weight.device, "dtype": layer.weight.dtype}
        if isinstance(layer, nn.Conv2d):
            return SupermaskConv2d(**convolution_settings(layer), **options).train(layer.training)
        return SupermaskLinear(layer.in_features, layer.out_features, **options).train(layer.training)

    return _swap(model, seeded, filter_fn)


def piggyback_(model: Model, *, filter_fn: Filter | None = None) -> Model:
    """Piggyback (Mallya et al., 2018), in place: masks over a pretrained model, which start with all kept.

    Every other parameter is frozen. Layers that `filter_fn(module, name)` refuses, such as a head, train as
    before. Wrap the result in `SupSup` to keep a mask, a head and normalisation statistics for each task.
    """

    def masked(layer: Any) -> nn.Module:
        return (SupermaskConv2d if isinstance(layer, nn.Conv2d) else SupermaskLinear).from_dense(layer)

    return _swap(model, masked, filter_fn)


def _swap(model: Model, convert: Callable[[Any], nn.Module], filter_fn: Filter | None) -> Model:
    """Layers that cannot be swapped, such as tied ones, are frozen with the rest."""
    check_module("model", model)
    if filter_fn is not None:
        check_callable("filter_fn", filter_fn)
    layers, stuck = named_layers(model), obstacles(model)
    refused = [each for each, names in layers.items() if filter_fn and not filter_fn(each, names[0])]
    successors: dict[nn.Module, nn.Module] = {
        layer: convert(layer)
        for layer in layers
        if isinstance(layer, nn.Linear | nn.Conv2d) and layer not in (model, *stuck, *refused)
    }
    if not successors:
        raise ValueError("model must hold a torch.nn.Linear or torch.nn.Conv2d that can be swapped")
    spared = {parameter for layer in refused for parameter in layer.parameters()}
    for parameter in set(model.parameters()) - spared:
        parameter.requires_grad_(False)
    replace(model, successors)
    for module in model.modules():
        # Their fused path reads the weights and never calls the layers, so it would miss the masks.
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
    return model
