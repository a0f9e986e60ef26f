"""Iterative magnitude pruning with rewinding (Renda, Frankle and Carbin, 2020)."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from ...runtime.checks import check_choice, check_integer, check_module, checked_numbers
from ...surgery.calling import copied
from ...surgery.kinds import form_of
from ...surgery.layers import converted, kept_weights, weight_shape
from ...surgery.pruning import candidates, present
from ...surgery.tree import named_layers
from .ranking import (
    Filter,
    Model,
    capped,
    checked_densest,
    checked_density,
    largest_overall,
    make_sparse_,
    prunable_layers,
)

TECHNIQUES = "learning-rate", "weights", "fine-tune"


def pruning_rounds(density: float, rounds: int | None = None) -> list[float]:
    """The density after each round. All rounds remove the same share: by default, at most a fifth."""
    density = checked_density(density)
    if rounds is None:
        rounds = max(1, math.ceil(round(math.log(density, 0.8), 9)))
    return [density ** (done / rounds) for done in range(1, check_integer("rounds", rounds, 1) + 1)]


def retraining_rates(rates: Sequence[float], steps: int, technique: str = "learning-rate") -> list[float]:
    """For `steps` after training at `rates`: rewinding replays their end, and fine-tuning holds the last."""
    check_choice("technique", technique, TECHNIQUES)
    rates = checked_numbers("rates", rates)
    steps = check_integer("steps", steps, 1, len(rates))
    return [rates[-1]] * steps if technique == "fine-tune" else rates[-steps:]


class RewindPoint:
    """A copy of a model's state, to which `prune_and_rewind_` can return."""

    def __init__(self, model: nn.Module) -> None:
        check_module("model", model)
        self._model = copied(model)

    def restore(self, model: nn.Module, masks: Mapping[str, Tensor]) -> None:
        """To a model whose named layers are now sparse under `masks`."""
        state = self._model.state_dict()
        names = named_layers(self._model)
        for name, mask in masks.items():
            layer = self._model.get_submodule(name)
            for alias in names[layer]:
                state = {key: value for key, value in state.items() if not key.startswith(f"{alias}.")}
                state |= converted(layer, "sparse", mask).state_dict(prefix=f"{alias}.")
        model.load_state_dict(state)


@torch.no_grad()
def prune_and_rewind_(
    model: Model,
    density: float,
    start: RewindPoint | None = None,
    *,
    densest: float = 1.0,
    filter_fn: Filter | None = None,
) -> Model:
    """One round, in place: keeps the largest surviving weights, on sparse layers, at that overall density.

    With `start`, the survivors and all other state then return to their values there. No layer keeps more
    than `densest` of its weights, rounded up.
    """
    density, layers = checked_density(density), prunable_layers(model, filter_fn)
    if not isinstance(start, RewindPoint | None):
        raise TypeError(f"start must be a RewindPoint; got {type(start).__name__}")
    densest = checked_densest(densest, density)
    sizes = {name: math.prod(weight_shape(layer)) for name, layer in layers.items()}
    scores = {name: capped(_survivors_sizes(layer), densest, sizes[name]) for name, layer in layers.items()}
    make_sparse_(model, list(layers.values()), largest_overall(scores, density, sum(sizes.values())))
    if start is not None:
        start.restore(model, {name: kept_weights(model.get_submodule(name)) for name in layers})
    return model


def _survivors_sizes(layer: nn.Module) -> Tensor:
    """Above 0 even for a survivor that is 0, so that it outranks the pruned weights."""
    sizes = candidates(layer).abs()
    return sizes if form_of(layer) == "dense" else sizes + torch.finfo(sizes.dtype).tiny * present(layer)
