"""Swaps a model's layers for sparse ones, and back."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..formats.bit_mask import BitMask
from ..nn.parts import mode_of
from ..nn.quantized import QuantizedLayer
from ..nn.sparse import SparseLayer
from ..ops.selection import topk_mask
from ..runtime.checks import check_fraction, check_module
from ..surgery.kinds import form_of
from ..surgery.layers import (
    DENSEST_SWAPPED,
    converted,
    density_of,
    effective_weight,
    is_sparse_enough,
    obstacle,
    stored,
    weight_shape,
)
from ..surgery.pruning import candidates, present, prune_
from ..surgery.splitting import splitting
from ..surgery.swap import swap_
from ..surgery.tree import Filter, choose, named_layers
from .batches import Data, check_data
from .one_shot import Pruning, prune_from_data
from .structures import Structure, checked_structure, is_whole, project

Model = TypeVar("Model", bound=nn.Module)

_SURELY_PRUNED = 0.9  # a layer that is no denser has not come by its zeros by chance
_NAMED = 6


def sparsify_(
    model: Model,
    density: float | Mapping[str, float] | None = None,
    *,
    data: Data | None = None,
    structure: Sequence[int] | str | None = None,
    scope: str = "layer",
    to: str = "sparse",
    filter_fn: Filter | None = None,
) -> Model:
    """Replaces a model's linear and convolutional layers with sparse ones in place, and returns the model.

    It converts `nn.Linear`, `nn.Conv1d`, `nn.Conv2d`, the projections of `nn.MultiheadAttention`, and Hugging
    Face's `Conv1D` and fused experts. Each Parameter stays the same object, so an existing optimiser stays
    valid. Layers that are already sparse or masked can only lose weights.

    - `density` is the share of the weights to keep. With None, nothing is pruned, and only layers that are at
      most 60% dense are converted. A mapping from layer names to densities prunes just those layers.
    - `data` is an iterable of unlabelled batches: tensors, mappings of named inputs or tuples of positional
      ones. With it, weights are chosen and refitted so that each layer's outputs change least, biases and
      batch norms are corrected, and a small output head stays dense. Without it, the weights of largest
      magnitude are kept.
    - `structure` is None for unstructured sparsity, a block shape such as `(1, 4)`, or "2:4", which keeps at
      most two of each four neighbouring inputs.
    - `scope="layer"` keeps `round(density * numel)` weights in each layer, and `scope="global"` in all of
      them together. With `data`, each layer's share then depends on the measured error from pruning it.
    - `to="sparse"` stores only the kept weights. `to="masked"` keeps the dense weights under a mask, for
      retraining.
    - `filter_fn(module, name)` returns whether a layer may be converted.

    >>> model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))
    >>> sk.sparsify_(model, 0.25)[0].density
    0.25
    """
    _check_holds_layers(model, "`SparseLinear.from_dense` or its like converts one")
    pattern = _checked_options(density, data, structure, scope, to)
    with splitting(model):
        choice = choose(model, filter_fn)
        layers, names = choice.layers, choice.names
        for layer in layers:
            if stored(layer, "weight").is_meta:
                raise ValueError(f"{names[layer]} is on the meta device; load the model's weights first")

        pruning = Pruning({}, {}, [])
        if density is None:
            skipped = [layer for layer in choice.skipped if _looks_pruned(layer)]
            others = [layer for layer in layers if form_of(layer) != to]
            taken = [layer for layer in others if form_of(layer) == "sparse" or is_sparse_enough(layer)]
            too_dense = [
                names[each] for each in others if each not in taken and density_of(each) <= _SURELY_PRUNED
            ]
            masks: Iterator[tuple[nn.Module, Tensor | BitMask]] = ((layer, present(layer)) for layer in taken)
        else:
            by_name = isinstance(density, Mapping)
            wanted = (
                _by_layer(model, density)
                if isinstance(density, Mapping)
                else dict.fromkeys(names, float(density))
            )
            densities = {layer: wanted[layer] for layer in layers if layer in wanted}
            skipped, too_dense = [layer for layer in choice.skipped if layer in wanted], []
            if data is None:
                masks = _largest_magnitudes(densities, pattern, scope == "global")
            else:
                pruning = prune_from_data(
                    model, densities, data, pattern, scope == "global", spare_head=not by_name
                )
                masks = ((layer, fit.mask) for layer, fit in pruning.fits.items())
        pruned = prune_(model, masks, to)
        with mode_of(model), torch.no_grad():
            pruning.write(pruned)
            for layer in pruned.values():
                if isinstance(pattern, tuple):
                    _declare_blocks(layer, pattern)

        warned = choice.warn_of_the_rest("sparsify_", skipped) if density is not None or skipped else False
        if emptied := [names[old] for old, new in pruned.items() if not density_of(new)]:
            _warn(f"sparsify_ left these layers empty, with no weight: {', '.join(emptied)}")
        if starved := [name for layer, name in names.items() if layer in pruning.starved]:
            _warn(
                "sparsify_ had fewer rows of data than inputs in these layers, and would gain from more: "
                + ", ".join(starved[:_NAMED])
                + (f" and {len(starved) - _NAMED} more" if len(starved) > _NAMED else "")
            )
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
    """Converts every sparse, masked or int8 layer back to its dense type in place, and returns the model.

    Pruned weights become zeros.

    >>> model = sk.sparsify_(nn.Sequential(nn.Linear(8, 4)), 0.25)
    >>> sk.densify_(model)[0]
    Linear(in_features=8, out_features=4, bias=True)
    """
    _check_holds_layers(model, "its `to_dense` converts one")
    ours = {layer: names[0] for layer, names in named_layers(model, ("masked", "sparse", "int8")).items()}
    with mode_of(model):
        successors = {layer: converted(layer, "dense") for layer in ours if not obstacle(layer)}
    tied: dict[Tensor, Any] = {}
    for layer, dense in successors.items():
        if isinstance(layer, QuantizedLayer):  # the one form that a tied weight can take
            dense.weight = tied.setdefault(layer.values, dense.weight)
    with splitting(model):  # which fuses attention and experts again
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


def _checked_options(density: Any, data: object, structure: object, scope: str, to: str) -> Structure:
    densities = (
        [] if density is None else list(density.values()) if isinstance(density, Mapping) else [density]
    )
    for each in densities:
        check_fraction("density", each)
    if not densities and (density is not None or data is not None or structure is not None):
        raise ValueError(f"density must be given, as a number or by layer, to prune to; got {density}")
    if isinstance(density, Mapping) and scope == "global":
        raise ValueError('scope="global" shares out one density; got a density for each layer')
    if data is not None:
        check_data(data)
    if scope not in ("layer", "global"):
        raise ValueError(f'scope must be "layer" or "global"; got {scope!r}')
    if to not in ("sparse", "masked"):
        raise ValueError(f'to must be "sparse" or "masked"; got {to!r}')
    return checked_structure(structure, max(densities, default=0))


def _looks_pruned(layer: nn.Module) -> bool:
    """Of a layer that was skipped, whose weight may be anything."""
    weight = vars(layer).get("weight", layer._parameters.get("weight"))
    if not isinstance(weight, Tensor) or type(weight) not in (Tensor, nn.Parameter) or weight.is_meta:
        return False
    return int(weight.count_nonzero()) <= DENSEST_SWAPPED * weight.numel()


def _by_layer(model: nn.Module, densities: Mapping[str, float]) -> dict[nn.Module, float]:
    layers = {name: layer for layer, names in named_layers(model).items() for name in names}
    if unknown := [name for name in densities if name not in layers]:
        raise ValueError(
            f"density must name linear or convolutional layers, as `named_modules` does; got {unknown[0]!r}"
        )
    return {layers[name]: float(density) for name, density in densities.items()}


def _largest_magnitudes(
    densities: Mapping[nn.Module, float], structure: Structure, pooled: bool
) -> Iterator[tuple[nn.Module, Tensor]]:
    for layers in [list(densities)] if pooled and densities else [[layer] for layer in densities]:
        density = densities[layers[0]]
        if structure is None:
            weights = [candidates(layer) for layer in layers]
            count = round(density * sum(math.prod(weight_shape(layer)) for layer in layers))
            largest = topk_mask(weights, min(count, sum(each.numel() for each in weights)), magnitude=True)
            yield from ((layer, mask.to_bool()) for layer, mask in zip(layers, largest, strict=True))
        else:
            masks = project([effective_weight(layer).flatten(1) for layer in layers], density, structure)
            yield from (
                (layer, mask.reshape(weight_shape(layer))) for layer, mask in zip(layers, masks, strict=True)
            )


def _declare_blocks(layer: nn.Module, block: tuple[int, int]) -> None:
    """A layer that had been pruned before may have only parts of its blocks."""
    if isinstance(layer, SparseLayer) and is_whole(layer.pattern.to_mask(), block):
        layer._rewire(None, None, block)
