"""Swaps a model's layers for sparse ones, and back."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..nn.masked import MaskedLayer
from ..nn.patterned import mode_of
from ..ops.selection import topk_mask
from ..runtime.checks import check_fraction, check_module, check_real
from ..surgery.layers import (
    DENSEST_SWAPPED,
    converted,
    effective_weight,
    form_of,
    is_sparse_enough,
    kept_weights,
    obstacle,
    stored,
    weight_shape,
)
from ..surgery.optimizers import hand_over
from ..surgery.tree import named_layers, obstacles, replace

Model = TypeVar("Model", bound=nn.Module)


def sparsify_(
    model: Model,
    density: float | None = None,
    *,
    scope: str = "layer",
    to: str = "sparse",
    filter_fn: Callable[[nn.Module, str], bool] | None = None,
) -> Model:
    """Swaps `nn.Linear`, `nn.Conv2d` and Hugging Face `Conv1D` layers for sparse ones, and returns the model.

    Without `density` it takes those at most 30% dense, and keeps their zeros. With it, it takes all, and
    keeps the `round(density * numel)` weights of largest magnitude in each "layer" or, with `scope="global"`,
    in the model. `to="masked"` keeps the weights dense under a mask, for retraining.
    `filter_fn(module, name)` narrows the choice. Layers that are already sparse or masked are only ever
    pruned further.

    An optimiser that holds the old parameters gets the new ones, and carries on.
    """
    _check_holds_layers(model, "`SparseLinear.from_dense` or its like converts one")
    _check_options(density, scope, to, filter_fn)
    names = named_layers(model)
    layers = [
        layer for layer in names if not filter_fn or all(filter_fn(layer, name) for name in names[layer])
    ]
    reasons = obstacles(model)
    skipped = [layer for layer in layers if layer in reasons]
    layers = [layer for layer in layers if layer not in reasons and 0 not in weight_shape(layer)]
    for layer in layers:
        if stored(layer, "weight").is_meta:
            raise ValueError(f"{names[layer][0]} is on the meta device; load the model's weights first")

    if density is None:
        skipped = [layer for layer in skipped if _looks_pruned(layer)]
        masks = _present_masks(layer for layer in layers if form_of(layer) != to)
    else:
        masks = _largest_magnitudes([layers] if scope == "global" else [[layer] for layer in layers], density)
    successors, emptied = {}, []
    with mode_of(model):
        for layer, mask in masks:
            successors[layer] = _under_mask(layer, mask, to)
            if not mask.count_nonzero():
                emptied.append(names[layer][0])
        hand_over(successors, with_state=True)
    replace(model, successors)

    if skipped:
        _warn(f"sparsify_ skipped {', '.join(f'{names[each][0]} ({reasons[each]})' for each in skipped)}")
    if emptied:
        _warn(f"sparsify_ left these layers empty, with no weight: {', '.join(emptied)}")
    if not (successors or skipped or layers):
        _warn("sparsify_ changed nothing: it found no linear or convolutional layer to choose")
    elif not (successors or skipped) and all(form_of(layer) == "dense" for layer in names):
        _warn(
            f"sparsify_ changed nothing: no chosen layer is at most {DENSEST_SWAPPED:.0%} dense. "
            "Give it a density to prune to"
        )
    return model


def densify_(model: Model) -> Model:
    """Swaps every sparse or masked layer for a dense one of its original type, and returns the model."""
    _check_holds_layers(model, "its `to_dense` converts one")
    ours = {layer: names[0] for layer, names in named_layers(model).items() if form_of(layer) != "dense"}
    with mode_of(model):
        successors = {layer: converted(layer, "dense") for layer in ours if not obstacle(layer)}
        hand_over(successors, with_state=True)
    replace(model, successors)
    if skipped := [f"{name} ({obstacle(layer)})" for layer, name in ours.items() if layer not in successors]:
        _warn(f"densify_ skipped {', '.join(skipped)}")
    return model


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)


def _check_holds_layers(model: nn.Module, remedy: str) -> None:
    check_module("model", model)
    if form_of(model):
        raise ValueError(
            f"model must hold the layers to swap; got a bare {type(model).__name__}, and {remedy}"
        )


def _check_options(density: float | None, scope: str, to: str, filter_fn: object) -> None:
    if density is not None:
        check_fraction("density", check_real("density", density))
    if scope not in ("layer", "global"):
        raise ValueError(f'scope must be "layer" or "global"; got {scope!r}')
    if to not in ("sparse", "masked"):
        raise ValueError(f'to must be "sparse" or "masked"; got {to!r}')
    if filter_fn is not None and not callable(filter_fn):
        raise TypeError(f"filter_fn must be a function of a module and its name; got {filter_fn!r}")


def _looks_pruned(layer: nn.Module) -> bool:
    """Of a layer that was skipped, whose weight may be anything."""
    weight: Any = vars(layer).get("weight", layer._parameters.get("weight"))
    return type(weight) in (Tensor, nn.Parameter) and not weight.is_meta and is_sparse_enough(weight != 0)


def _present_masks(layers: Iterable[nn.Module]) -> Iterator[tuple[nn.Module, Tensor]]:
    for layer in layers:
        mask = kept_weights(layer)
        if form_of(layer) == "sparse" or is_sparse_enough(mask):
            yield layer, mask


def _largest_magnitudes(groups: list[list[nn.Module]], density: float) -> Iterator[tuple[nn.Module, Tensor]]:
    for layers in groups:
        weights = [effective_weight(layer) for layer in layers]
        count = round(float(density) * sum(weight.numel() for weight in weights))
        for layer, largest in zip(layers, topk_mask(weights, count, magnitude=True), strict=True):
            mask = largest.to_bool()
            yield layer, mask if form_of(layer) == "dense" else mask & kept_weights(layer)


@torch.no_grad()
def _under_mask(layer: nn.Module, mask: Tensor, to: str) -> nn.Module:
    if form_of(layer) == to and mask.equal(kept_weights(layer)):
        return layer
    if isinstance(layer, MaskedLayer) and to == "masked":
        layer.set_mask(mask)
        return layer
    successor = converted(layer, to, mask)
    if isinstance(successor, MaskedLayer) and isinstance(layer, nn.Linear | nn.Conv2d):
        # The same parameter, so that an optimiser carries on. It may hide values that torch had pruned.
        weight = stored(layer, "weight")
        successor.weight = weight.masked_fill_(mask & (successor.weight == 0), 0)
    return successor
