"""What the methods that prune single weights share: choosing layers, ranking them together and swapping."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from ...formats.bit_mask import BitMask
from ...ops.selection import topk_mask
from ...runtime.checks import check_callable, check_module, check_real
from ...surgery.layers import converted
from ...surgery.optimizers import hand_over
from ...surgery.tree import named_layers, obstacles, replace

Model = TypeVar("Model", bound=nn.Module)
Filter = Callable[[nn.Module, str], bool]


def checked_density(density: float) -> float:
    density = check_real("density", density)
    if not 0 < density <= 1:
        raise ValueError(f"density must be above 0 and at most 1; got {density}")
    return density


def prunable_layers(model: nn.Module, filter_fn: Filter | None) -> dict[str, nn.Module]:
    """By name, the layers that `sparsify_` would take."""
    check_module("model", model)
    if filter_fn is not None:
        check_callable("filter_fn", filter_fn)
    stuck = obstacles(model)
    chosen = {
        names[0]: layer
        for layer, names in named_layers(model).items()
        if layer is not model and (not filter_fn or all(filter_fn(layer, name) for name in names))
    }
    layers = {name: layer for name, layer in chosen.items() if layer not in stuck}
    if not layers:
        raise ValueError("model must hold a linear or convolutional layer that can be swapped")
    if skipped := [f"{name} ({stuck[layer]})" for name, layer in chosen.items() if layer in stuck]:
        warnings.warn(f"these layers are not pruned: {', '.join(skipped)}", stacklevel=3)
    return layers


def largest_overall(scores: Mapping[str, Tensor], density: float) -> list[BitMask]:
    """Masks of the largest absolute scores under one threshold. A layer below it keeps its best, loudly."""
    tensors = list(scores.values())
    count = round(density * sum(each.numel() for each in tensors))
    masks = topk_mask(tensors, count, magnitude=True)
    emptied = [name for name, mask in zip(scores, masks, strict=True) if not mask.words.count_nonzero()]
    if not emptied:
        return masks
    warnings.warn(
        f"pruning would leave these layers empty, so each keeps only its best: {', '.join(emptied)}. "
        "Raise the density, or spare them",
        stacklevel=3,
    )
    return topk_mask([_with_best_on_top(each) for each in tensors], max(count, len(tensors)))


def _with_best_on_top(scores: Tensor) -> Tensor:
    sizes = scores.detach().abs().flatten()
    return sizes.index_fill_(0, sizes.argmax(), math.inf).view(scores.shape)


@torch.no_grad()
def make_sparse_(model: Model, layers: Sequence[nn.Module], masks: Sequence[Tensor | BitMask]) -> Model:
    """Swaps each layer for a sparse one under its mask. Optimisers carry on."""
    successors = {layer: converted(layer, "sparse", mask) for layer, mask in zip(layers, masks, strict=True)}
    hand_over(successors, with_state=True)
    replace(model, successors)
    return model
