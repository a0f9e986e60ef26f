"""Dynamic pruning with feedback."""

from dataclasses import dataclass

from torch import nn

from ...baselines import pruning as plain
from ...methods import DPF, cubic_density
from ..data.scenarios import Task
from .bases.magnitude import MagnitudePruner, MagnitudeRecipe


@dataclass(frozen=True)
class Settings(MagnitudeRecipe):
    lr: float = 0.05
    every: int = 2


class OnKernels(MagnitudePruner):
    Settings = Settings

    @property
    def pruning_steps(self) -> int:
        return max(1, self.settings.steps * 3 // 4)

    def prune(self, model: nn.Module, task: Task) -> nn.Module:
        options = {"every": self.settings.every, "densest": self.settings.densest}
        dpf = DPF(model, self.density, self.pruning_steps, filter_fn=self.takes, **options)
        self.fit(model, task, self.rates, after_step=dpf.update)
        return dpf.finish()


class Plain(OnKernels):
    on_kernels = False

    def prune(self, model: nn.Module, task: Task) -> nn.Module:
        chosen, layers = self.settings, plain.mask_layers(model, straight_through=True)

        def update(step: int) -> None:
            if step == self.pruning_steps or (step < self.pruning_steps and step % chosen.every == 0):
                density = cubic_density(step, self.pruning_steps, chosen.density)
                plain.keep_largest(layers, [each.layer.weight for each in layers], density)

        self.fit(model, task, self.rates, after_step=update)
        return model


ON_KERNELS, PLAIN = OnKernels, Plain
