"""What the methods that prune single weights share: choosing layers, ranking them together and swapping."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import TypeVar

from torch import Tensor, nn

from ...formats.bit_mask import BitMask
from ...ops.selection import topk_mask
from ...runtime.checks import check_real
from ...surgery.pruning import prune_
from ...surgery.tree import Filter as Filter
from ...surgery.tree import choose

Model = TypeVar("Model", bound=nn.Module)


def checked_density(density: float) -> float:
    density = check_real("density", density)
    if not 0 < density <= 1:
        raise ValueError(f"density must be above 0 and at most 1; got {density}")
    return density


def checked_densest(densest: float, density: float) -> float:
    densest = check_real("densest", densest)
    if not density <= densest <= 1:
        raise ValueError(f"densest must be between the density, {density:g}, and 1; got {densest}")
    return densest


def prunable_layers(model: nn.Module, filter_fn: Filter | None) -> dict[str, nn.Module]:
    """By name, the layers that `sparsify_` would take."""
    choice = choose(model, filter_fn)
    if not choice.layers:
        raise ValueError("model must hold a linear or convolutional layer that can be swapped")
    choice.warn_of_the_rest("pruning")
    return {choice.names[layer]: layer for layer in choice.layers}


def largest_overall(scores: Mapping[str, Tensor], density: float, total: int | None = None) -> list[BitMask]:
    """Masks of the largest absolute scores under one threshold. A layer below it keeps its best, loudly.

    `density` is a share of `total` weights: by default, of those that have scores.
    """
    tensors = list(scores.values())
    scored = sum(each.numel() for each in tensors)
    count = min(round(density * (total or scored)), scored)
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


def capped(scores: Tensor, densest: float, size: int) -> Tensor:
    """The scores of a layer of `size` weights, with 0 for all but the largest `densest` of that many."""
    most = math.ceil(round(densest * size, 6))
    if most >= scores.numel():
        return scores
    return scores.detach() * topk_mask(scores, most, magnitude=True).to_bool()


def _with_best_on_top(scores: Tensor) -> Tensor:
    sizes = scores.detach().abs().flatten()
    return sizes.index_fill_(0, sizes.argmax(), math.inf).view(scores.shape)


def make_sparse_(model: Model, layers: Sequence[nn.Module], masks: Sequence[Tensor | BitMask]) -> Model:
    """Swaps each layer for a sparse one under its mask. Optimisers carry on."""
    prune_(model, zip(layers, masks, strict=True), "sparse")
    return model
