"""What RigL and SET share: the schedule, dropping the smallest weights, and one choice for all ranks."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...formats.pattern import Pattern
from ...interop.wrappers import process_groups
from ...nn.sparse import SparseLayer
from ...ops.selection import topk_mask
from ...runtime.checks import check_fraction, check_integer, check_module, check_real
from ...runtime.plans import forget_plans
from .blocks import Weights, movable

# From what can move, the pattern after the drop and a count, to the `(2, count)` entries that grow.
Growth = Callable[[Weights, Pattern, int], Tensor]


class Rewiring:
    """Counts steps, and every so often exchanges each sparse layer's smallest weights for new ones."""

    def __init__(self, model: nn.Module, steps: int, *, every: int = 100, fraction: float = 0.3) -> None:
        check_module("model", model)
        check_fraction("fraction", fraction := check_real("fraction", fraction))
        self.model, self.fraction = model, fraction
        self.steps, self.every = check_integer("steps", steps, 1), check_integer("every", every, 1)
        if not self._layers():
            raise ValueError(
                "model must hold a sparse layer that trains, such as sk.nn.SparseLinear; "
                "sk.methods.erk_ makes them from dense ones"
            )
        self._move_to(0)

    def step(self) -> bool:
        """Call it after each step of the optimiser, on every rank. Returns whether this step rewired."""
        step = self.steps_taken + 1
        if due := self._is_due(step):
            share = self.fraction * (1 + math.cos(math.pi * step / self.steps)) / 2
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                self._rewire_all(share)
        self._move_to(step)
        return due

    def state_dict(self) -> dict[str, int]:
        """The place in the schedule. The patterns are in the model's own state dict."""
        return {"steps_taken": self.steps_taken}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Goes on from where `state_dict` was taken."""
        if not isinstance(state, Mapping) or "steps_taken" not in state:
            raise ValueError(f"state must be what state_dict returns; got {state!r:.80}")
        self._move_to(check_integer("steps_taken", state["steps_taken"], 0))

    def _move_to(self, step: int) -> None:
        self.steps_taken = step

    def _is_due(self, step: int) -> bool:
        return step < self.steps and step % self.every == 0

    def _rewire_all(self, share: float) -> None:
        raise NotImplementedError

    def _layers(self) -> dict[str, SparseLayer]:
        layers = {
            name: layer
            for name, layer in self.model.named_modules()
            if isinstance(layer, SparseLayer) and layer.values.requires_grad and 0 < layer.density < 1
        }
        if any(layer._mesh is not None for layer in layers.values()):
            raise ValueError("a layer that FSDP2 has sharded cannot be rewired; use DDP")
        return layers


def rewire(layer: SparseLayer, share: float, growth: Growth) -> None:
    """Drops that share of the layer's weights, and grows as many."""
    units = movable(layer.pattern)
    pattern, count = units.pattern, round(share * units.pattern.nnz)
    if not count:
        return
    for index in layer.pattern.crow, layer.pattern.col:
        forget_plans(index)  # they are about to die, and rewiring is when memory peaks
    keep = topk_mask(units.magnitudes(layer.values), pattern.nnz - count).to_bool()
    grow = growth(units, _restricted(pattern, keep), count)
    if (group := process_groups.get(layer)) is not None:
        _take_first_rank(group, keep, grow)
    keep, grow = _without_round_trips(pattern, keep, grow)
    layer.rewire_(*units.of_the_layer(keep, grow))


def _restricted(pattern: Pattern, keep: Tensor) -> Pattern:
    kept, crow = keep.nonzero()[:, 0], pattern.crow
    return Pattern(torch.searchsorted(kept, crow.long()).to(crow.dtype), pattern.col[kept], pattern.shape)


def _without_round_trips(pattern: Pattern, keep: Tensor, grow: Tensor) -> tuple[Tensor, Tensor]:
    """An entry that would be dropped and grown again keeps its value and its optimiser's state."""
    positions, grown = pattern.positions(), grow[0] * pattern.shape[1] + grow[1]
    nearest = torch.searchsorted(positions, grown).clamp_max_(pattern.nnz - 1)
    returning = positions[nearest] == grown
    return keep.index_fill_(0, nearest[returning], True), grow[:, ~returning]


def _take_first_rank(group: Any, *choices: Tensor) -> None:
    """Ranks draw other numbers, and on other hardware they round in other ways."""
    for choice in choices:
        dist.broadcast(choice, dist.get_global_rank(group, 0), group)
