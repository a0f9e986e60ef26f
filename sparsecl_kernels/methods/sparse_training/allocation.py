"""The Erdos-Renyi-kernel allocation (Evci et al., 2020): how many weights each layer gets."""

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from ...formats.pattern import from_positions
from ...ops.regrowth import random_absent
from ...runtime.checks import check_integer, check_module, checked_list
from ...surgery.kinds import form_of
from ...surgery.layers import stored, weight_shape
from ...surgery.splitting import splitting
from ..pruning.ranking import Filter, Model, checked_density, make_sparse_, prunable_layers


def erk_densities(shapes: Iterable[Sequence[int]], density: float) -> list[float]:
    """A density for each weight shape, such that `density` of all the weights are kept.

    A layer's number of weights is in proportion to the sum of its sides, so small layers are denser. A layer
    that would overflow is full, and the others share what is left.

    >>> densities = sk.methods.erk_densities([(300, 784), (100, 300), (10, 100)], 0.1)
    >>> [round(each, 2) for each in densities]
    [0.08, 0.23, 1.0]
    """
    density = checked_density(density)
    shapes = [
        [check_integer("each side of a shape", side, 1) for side in checked_list("each shape", shape)]
        for shape in checked_list("shapes", shapes)
    ]
    if not all(shapes):
        raise ValueError("each shape must have at least one side; got ()")
    sizes, sides = [math.prod(shape) for shape in shapes], [sum(shape) for shape in shapes]
    weights_left, sides_left, densities = density * sum(sizes), sum(sides), [1.0] * len(shapes)
    for layer in sorted(range(len(shapes)), key=lambda layer: sizes[layer] / sides[layer]):  # densest first
        count = min(weights_left * sides[layer] / sides_left, sizes[layer])
        densities[layer] = count / sizes[layer]
        weights_left, sides_left = weights_left - count, sides_left - sides[layer]
    return densities


def erk_(model: Model, density: float, *, filter_fn: Filter | None = None) -> Model:
    """Swaps a fresh model's layers for sparse ones with random patterns at `erk_densities`, in place.

    The kept weights are scaled by `1 / sqrt(their layer's density)`, so that outputs start with the variance
    that the dense model gave them. A layer that would be full stays dense, as does one that
    `filter_fn(module, name)` refuses, which does not count towards `density`.

    >>> sk.methods.erk_(nn.Sequential(nn.Linear(20, 10)), density=0.2)[0].density
    0.2
    """
    check_module("model", model)
    with splitting(model):
        _thin(model, prunable_layers(model, filter_fn), density)
    return model


@torch.no_grad()
def _thin(model: nn.Module, chosen: Mapping[str, nn.Module], density: float) -> None:
    for name, layer in chosen.items():
        if form_of(layer) != "dense" or stored(layer, "weight").is_meta:
            raise ValueError(f"erk_ takes dense layers that have weights; {name} is not one")
    densities = erk_densities([weight_shape(layer) for layer in chosen.values()], density)
    thinned = {name: share for name, share in zip(chosen, densities, strict=True) if share < 1}
    layers = [chosen[name] for name in thinned]
    masks = [
        _random_mask(weight_shape(layer), share, stored(layer, "weight").device)
        for layer, share in zip(layers, thinned.values(), strict=True)
    ]
    make_sparse_(model, layers, masks)
    for name, share in thinned.items():
        stored(model.get_submodule(name), "weight").mul_(share**-0.5)


def _random_mask(shape: Sequence[int], density: float, device: torch.device) -> Tensor:
    empty = from_positions(torch.arange(0, device=device), (shape[0], math.prod(shape[1:])))
    mask = empty.to_mask()
    mask[tuple(random_absent(empty, max(round(density * mask.numel()), 1)))] = True
    return mask.view(*shape)
