"""Dynamic pruning with feedback (Lin et al., 2020)."""

from typing import Any

import torch
from torch import nn

from ...runtime.checks import check_fraction, check_integer
from ...surgery.pruning import candidates, prune_
from .ranking import (
    Filter,
    capped,
    checked_densest,
    checked_density,
    largest_overall,
    make_sparse_,
    prunable_layers,
)


def cubic_density(step: int, steps: int, density: float) -> float:
    """Falls from 1 at step 0 to `density` at `steps`, fastest at first, and stays there."""
    check_fraction("density", density)
    done = check_integer("step", step, 0) / check_integer("steps", steps, 1)
    return density + (1 - density) * max(0, 1 - done) ** 3


class DPF:
    """Trains dense weights through a global magnitude mask, so that pruned weights can return.

    It swaps the model's layers for masked ones, whose gradients are not masked. Call `update(step)` after
    each step of the optimiser, and `finish()` at the end. The density is reached after `steps` steps.
    No layer then keeps more than `densest` of its weights, rounded up.

    >>> dpf = sk.methods.DPF(nn.Sequential(nn.Linear(10, 10)), density=0.2, steps=100)
    >>> dpf.update(100)
    >>> dpf.finish()[0].density
    0.2
    """

    def __init__(
        self,
        model: nn.Module,
        density: float,
        steps: int,
        *,
        every: int = 16,
        densest: float = 1.0,
        filter_fn: Filter | None = None,
    ) -> None:
        self.model, self.density = model, checked_density(density)
        self.densest = checked_densest(densest, self.density)
        self.steps, self.every = check_integer("steps", steps, 1), check_integer("every", every, 1)
        chosen = prunable_layers(model, filter_fn)
        everything = (
            (layer, torch.ones_like(candidates(layer), dtype=torch.bool)) for layer in chosen.values()
        )
        prune_(model, everything, "masked")
        self.layers: dict[str, Any] = {name: model.get_submodule(name) for name in chosen}
        for layer in self.layers.values():
            layer.straight_through = True

    def update(self, step: int) -> None:
        """Renews the masks when `step`, the number of steps taken, is a multiple of `every` or is `steps`.

        They then stay: weights at the threshold would trade places however small the learning rate became.
        """
        step = check_integer("step", step, 0)
        if step == self.steps or (step < self.steps and step % self.every == 0):
            self._mask_at(step)

    def finish(self) -> nn.Module:
        """Swaps the layers for sparse ones at the final density, and returns the model."""
        layers = list(self.layers.values())
        wanted = max(round(self.density * sum(layer.weight_orig.numel() for layer in layers)), len(layers))
        if sum(layer.mask.count() for layer in layers) != wanted:  # else keep the masks that were trained
            self._mask_at(self.steps)
        return make_sparse_(self.model, layers, [layer.mask for layer in layers])

    def _mask_at(self, step: int) -> None:
        density, densest = (cubic_density(step, self.steps, each) for each in (self.density, self.densest))
        weights = {name: layer.weight_orig for name, layer in self.layers.items()}
        scores = {name: capped(each, densest, each.numel()) for name, each in weights.items()}
        masks = largest_overall(scores, density)
        for layer, mask in zip(self.layers.values(), masks, strict=True):
            layer.set_mask(mask)
