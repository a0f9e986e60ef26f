"""Takes weights away from layers in any form. A sparse layer's dense weight is never built."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ..formats.bit_mask import BitMask
from ..nn.masked import MaskedLayer
from ..nn.parts import mode_of
from ..nn.sparse import SparseLayer
from .layers import converted, effective_weight, kept_weights
from .swap import swap_


def candidates(layer: nn.Module) -> Tensor:
    """The weights to choose among: a sparse layer's `values`, or the weight that any other applies."""
    return layer.values.detach() if isinstance(layer, SparseLayer) else effective_weight(layer)


def present(layer: nn.Module) -> Tensor:
    """A bool mask over `candidates`: those that the layer has, or that are not zero in a dense one."""
    if isinstance(layer, SparseLayer):
        return torch.ones_like(layer.values, dtype=torch.bool)
    return kept_weights(layer)


@torch.no_grad()
def prune_(
    model: nn.Module, masks: Iterable[tuple[nn.Module, Tensor | BitMask]], to: str
) -> dict[nn.Module, nn.Module]:
    """Gives each layer the form `to`, with the weights that its mask keeps, and returns what each has become.

    A mask is over the layer's `candidates` or its weight. A sparse or masked layer only loses weights.
    Nothing changes until every mask has been drawn.
    """
    successors: dict[nn.Module, nn.Module] = {}
    in_place: list[tuple[nn.Module, Tensor]] = []
    with mode_of(model):
        for layer, given in masks:
            mask = _over_candidates(layer, given.to_bool() if isinstance(given, BitMask) else given)
            if isinstance(layer, SparseLayer if to == "sparse" else MaskedLayer):
                successors[layer] = layer
                in_place.append((layer, mask))
            else:
                successors[layer] = converted(layer, to, _over_weight(layer, mask))
        for layer, mask in in_place:
            if isinstance(layer, MaskedLayer):
                layer.set_mask(mask)
            elif isinstance(layer, SparseLayer) and not mask.all():
                layer._rewire(mask, None, None)  # single weights go, so blocks do too
    swap_(model, successors)
    return successors


def _over_candidates(layer: nn.Module, mask: Tensor) -> Tensor:
    if isinstance(layer, SparseLayer):
        return mask if mask.dim() == 1 else mask.flatten()[layer.pattern.positions()]
    return mask & kept_weights(layer) if isinstance(layer, MaskedLayer) else mask


def _over_weight(layer: nn.Module, mask: Tensor) -> Tensor:
    if not isinstance(layer, SparseLayer):
        return mask
    kept = kept_weights(layer)
    return kept.masked_scatter(kept, mask)
