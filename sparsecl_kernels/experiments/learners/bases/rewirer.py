"""What the learners of dynamic sparse training share."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import nn

from ....baselines.regrowth import MaskedRewiring, on_onednn
from ....methods import erk_, erk_densities
from ....methods.sparse_training.rewiring import Rewiring
from ....runtime.checks import check_fraction
from ....surgery.tree import choose
from ...data.scenarios import Scenario, Task
from .pruner import Pruner, Recipe


@dataclass(frozen=True)
class Settings(Recipe):
    lr: float = 0.1
    density: float = 0.05
    every: int = 100
    fraction: float = 0.3


class Rewirer(Pruner):
    """Starts from the Erdos-Renyi-kernel allocation, and rewires for three quarters of the run."""

    Settings = Settings
    takes_model = True
    method: ClassVar[type[Rewiring]]

    def __init__(self, scenario: Scenario, settings: Any) -> None:
        super().__init__(scenario, settings)
        check_fraction("fraction", settings.fraction)
        steps = max(1, settings.steps * 3 // 4)
        self.schedule = {"steps": steps, "every": settings.every, "fraction": settings.fraction}

    def prune(self, model: nn.Module, task: Task) -> nn.Module:
        rewiring = self.method(erk_(model, self.settings.density), **self.schedule)

        def rewire(step: int) -> None:
            rewiring.step()

        self.fit(model, task, self.rates, after_step=rewire)
        return model


class PlainRewirer(Rewirer):
    on_kernels = False
    by_gradient: ClassVar[bool]

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        self._optimizer = super().optimizer(model)
        return self._optimizer

    def prune(self, model: nn.Module, task: Task) -> nn.Module:
        layers: list[Any] = choose(model, None).layers
        densities = erk_densities([layer.weight.shape for layer in layers], self.settings.density)
        rewiring = MaskedRewiring(layers, densities, **self.schedule, by_gradient=self.by_gradient)
        quick = on_onednn(model) if type(model) is nn.Sequential else model
        self.fit(quick, task, self.rates, after_step=lambda _: rewiring.step(self._optimizer))
        return model
