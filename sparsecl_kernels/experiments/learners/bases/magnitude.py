"""What the learners share that prune single weights by their size."""

import math
from dataclasses import dataclass
from typing import Any

from torch import nn

from ....methods.pruning.ranking import checked_densest
from ....surgery.layers import weight_shape
from ....surgery.tree import named_layers
from ...data.scenarios import Scenario
from .pruner import Pruner, Recipe


@dataclass(frozen=True)
class MagnitudeRecipe(Recipe):
    density: float = 0.05  # of all the weights, those of spared layers too
    densest: float = 1.0
    spare_ends: bool = False  # the first layer and the last


class MagnitudePruner(Pruner):
    """A subclass has `Settings` that extend `MagnitudeRecipe`, and prunes what `takes` to `self.density`."""

    takes_model = True

    def __init__(self, scenario: Scenario, settings: Any) -> None:
        super().__init__(scenario, settings)
        if not self.on_kernels and (settings.spare_ends or settings.densest < 1):
            raise ValueError("the plain baseline has one threshold, and takes no densest or spare_ends")
        sizes = {name: math.prod(weight_shape(each)) for each, (name, *_) in named_layers(self.model).items()}
        names = list(sizes)
        self._spared = {names[0], names[-1]} if settings.spare_ends else set()
        spared = sum(sizes[name] for name in self._spared) / sum(sizes.values())
        if spared >= settings.density:
            raise ValueError(f"spare_ends keeps {spared:.1%} of the weights, so density must be above that")
        self.density = (settings.density - spared) / (1 - spared)
        checked_densest(settings.densest, self.density)

    def takes(self, layer: nn.Module, name: str) -> bool:
        return name not in self._spared
