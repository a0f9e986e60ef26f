"""Swaps a model's layers for sparse ones, and back."""

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import TypeVar

from torch import Tensor, nn

from ..nn.parts import mode_of
from ..ops.selection import topk_mask
from ..runtime.checks import check_fraction, check_module, check_real
from ..surgery.kinds import form_of
from ..surgery.layers import (
    DENSEST_SWAPPED,
    converted,
    density_of,
    is_sparse_enough,
    obstacle,
    stored,
    weight_shape,
)
from ..surgery.pruning import candidates, present, prune_
from ..surgery.swap import swap_
from ..surgery.tree import Filter, choose, named_layers

Model = TypeVar("Model", bound=nn.Module)

_SURELY_PRUNED = 0.9  # a layer that is no denser has not come by its zeros by chance


def sparsify_(
    model: Model,
    density: float | None = None,
    *,
    scope: str = "layer",
    to: str = "sparse",
    filter_fn: Filter | None = None,
) -> Model:
    """Swaps `nn.Linear`, `nn.Conv2d` and Hugging Face `Conv1D` layers for sparse ones, and returns the model.

    Without `density` it takes those at most 60% dense, and keeps their zeros. With it, it takes all, and
    keeps the `round(density * numel)` weights of largest magnitude in each "layer" or, with `scope="global"`,
    in the model. `to="masked"` keeps the weights dense under a mask, for retraining.
    `filter_fn(module, name)` narrows the choice. Layers that are already sparse or masked are only ever
    pruned further.

    Each Parameter stays the same object, so an optimiser carries on.
    """
    _check_holds_layers(model, "`SparseLinear.from_dense` or its like converts one")
    _check_options(density, scope, to)
    choice = choose(model, filter_fn)
    layers, names = choice.layers, choice.names
    for layer in layers:
        if stored(layer, "weight").is_meta:
            raise ValueError(f"{names[layer]} is on the meta device; load the model's weights first")

    if density is None:
        skipped = [layer for layer in choice.skipped if _looks_pruned(layer)]
        others = [layer for layer in layers if form_of(layer) != to]
        taken = [layer for layer in others if form_of(layer) == "sparse" or is_sparse_enough(layer)]
        too_dense = [
            names[each] for each in others if each not in taken and density_of(each) <= _SURELY_PRUNED
        ]
        masks: Iterator[tuple[nn.Module, Tensor]] = ((layer, present(layer)) for layer in taken)
    else:
        skipped, too_dense = list(choice.skipped), []
        masks = _largest_magnitudes([layers] if scope == "global" else [[layer] for layer in layers], density)
    pruned = prune_(model, masks, to)

    warned = choice.warn_of_the_rest("sparsify_", skipped) if density is not None or skipped else False
    if emptied := [names[old] for old, new in pruned.items() if not density_of(new)]:
        _warn(f"sparsify_ left these layers empty, with no weight: {', '.join(emptied)}")
    if too_dense and pruned:
        _warn(f"sparsify_ left these, which are over {DENSEST_SWAPPED:.0%} dense: {', '.join(too_dense)}")
    if not (pruned or warned or layers):
        _warn("sparsify_ changed nothing: it found no linear or convolutional layer to choose")
    elif not (pruned or warned) and all(form_of(layer) == "dense" for layer in names):
        _warn(
            f"sparsify_ changed nothing: no chosen layer is at most {DENSEST_SWAPPED:.0%} dense. "
            "Give it a density to prune to"
        )
    return model


def densify_(model: Model) -> Model:
    """Swaps every sparse, masked or int8 layer for a dense one of its first type, and returns the model."""
    _check_holds_layers(model, "its `to_dense` converts one")
    ours = {layer: names[0] for layer, names in named_layers(model, ("masked", "sparse", "int8")).items()}
    with mode_of(model):
        successors = {layer: converted(layer, "dense") for layer in ours if not obstacle(layer)}
    swap_(model, successors)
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


def _check_options(density: float | None, scope: str, to: str) -> None:
    if density is not None:
        check_fraction("density", check_real("density", density))
    if scope not in ("layer", "global"):
        raise ValueError(f'scope must be "layer" or "global"; got {scope!r}')
    if to not in ("sparse", "masked"):
        raise ValueError(f'to must be "sparse" or "masked"; got {to!r}')


def _looks_pruned(layer: nn.Module) -> bool:
    """Of a layer that was skipped, whose weight may be anything."""
    weight = vars(layer).get("weight", layer._parameters.get("weight"))
    if not isinstance(weight, Tensor) or type(weight) not in (Tensor, nn.Parameter) or weight.is_meta:
        return False
    return int(weight.count_nonzero()) <= DENSEST_SWAPPED * weight.numel()


def _largest_magnitudes(
    groups: Sequence[Sequence[nn.Module]], density: float
) -> Iterator[tuple[nn.Module, Tensor]]:
    for layers in groups:
        weights = [candidates(layer) for layer in layers]
        count = round(float(density) * sum(math.prod(weight_shape(layer)) for layer in layers))
        largest = topk_mask(weights, min(count, sum(each.numel() for each in weights)), magnitude=True)
        yield from ((layer, mask.to_bool()) for layer, mask in zip(layers, largest, strict=True))
