"""Finding layers in a model and replacing them."""

from collections import Counter
from collections.abc import Mapping

from torch import nn

from .layers import form_of, obstacle, stored
from .parents import adapt_parents


def named_layers(model: nn.Module) -> dict[nn.Module, list[str]]:
    """Each linear or convolutional layer, with every name that it has."""
    names: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if form_of(module):
            names.setdefault(module, []).append(name)
    return names


def obstacles(model: nn.Module) -> dict[nn.Module, str]:
    """The layers that must stay as they are, each with the reason."""
    layers = named_layers(model)
    found = {layer: reason for layer in layers if (reason := obstacle(layer))}
    holders = Counter(
        _address(parameter) for module in model.modules() for parameter in module.parameters(recurse=False)
    )
    for layer in layers.keys() - found.keys():
        if holders[_address(stored(layer, "weight"))] > 1:
            found[layer] = "its weight is tied"
    for module in model.modules():
        if isinstance(module, nn.MultiheadAttention) and form_of(module.out_proj) == "dense":
            found[module.out_proj] = "its parent never calls it"
    return found


def replace(model: nn.Module, successors: Mapping[nn.Module, nn.Module]) -> None:
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if child is not None and child in successors:
                parent._modules[name] = successors[child]
    adapt_parents(model)


def _address(parameter: nn.Parameter) -> object:
    """Equal for parameters that start at the same memory, as a transposed tie does."""
    try:
        return parameter.data_ptr() or id(parameter)
    except (RuntimeError, ValueError):  # lazy, sparse or distributed: it has no memory of its own
        return id(parameter)
