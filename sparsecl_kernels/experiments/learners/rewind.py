"""Iterative magnitude pruning. Every round retrains for nine tenths of the first training."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from ...baselines import pruning as plain
from ...methods import RewindPoint, prune_and_rewind_, pruning_rounds, retraining_rates
from ...methods.pruning.rewind import TECHNIQUES
from ..data.scenarios import Task
from .bases.learner import one_of
from .bases.magnitude import MagnitudePruner, MagnitudeRecipe

_FINAL_RATE = 0.01  # of the peak: fine-tuning goes on at it


@dataclass(frozen=True)
class Settings(MagnitudeRecipe):
    steps: int = 1500
    rounds: int = 8
    technique: str = one_of(*TECHNIQUES)


class OnKernels(MagnitudePruner):
    Settings = Settings

    def prune(self, model: nn.Module, task: Task) -> nn.Module:
        chosen, start = self.settings, None
        densities, caps = (pruning_rounds(each, chosen.rounds) for each in (self.density, chosen.densest))
        early = chosen.steps // 10

        def remember(step: int) -> None:
            nonlocal start
            if step == early and chosen.technique == "weights":
                start = self._remember(model)

        remember(0)
        self.fit(model, task, self.rates, after_step=remember)
        rates = retraining_rates([*self.rates[:-1], _FINAL_RATE], chosen.steps - early, chosen.technique)
        for density, densest in zip(densities, caps, strict=True):
            self._prune_and_rewind(model, density, densest, start)
            self.fit(model, task, rates)
        return model

    def _remember(self, model: nn.Module) -> Any:
        return RewindPoint(model)

    def _prune_and_rewind(self, model: nn.Module, density: float, densest: float, start: Any) -> None:
        prune_and_rewind_(model, density, start, densest=densest, filter_fn=self.takes)


class Plain(OnKernels):
    on_kernels = False

    def _remember(self, model: nn.Module) -> Any:
        return [(each, each.detach().clone()) for each in (*model.parameters(), *model.buffers())]

    def _prune_and_rewind(self, model: nn.Module, density: float, densest: float, start: Any) -> None:
        layers = plain.mask_layers(model)
        plain.keep_largest(layers, [each.masked_weight() for each in layers], density)
        for tensor, value in start or ():
            tensor.detach().copy_(value)


ON_KERNELS, PLAIN = OnKernels, Plain
