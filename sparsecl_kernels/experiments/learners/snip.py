"""SNIP from orthogonal weights, with the isometry repaired before training."""

from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from ...baselines import pruning as plain
from ...methods import orthogonal_init_, repair_isometry_, snip_
from ..data.scenarios import Task
from .bases.pruner import Pruner, Recipe

_SCORED_IMAGES = 1000
_REPAIR_STEPS = 100


@dataclass(frozen=True)
class Settings(Recipe):
    steps: int = 5000
    density: float = 0.05
    repair: bool = True


class OnKernels(Pruner):
    Settings = Settings
    takes_model = True

    def prune(self, model: nn.Module, task: Task) -> nn.Module:
        x, labels = next(task.train.shuffled(_SCORED_IMAGES, 1))
        loss = cross_entropy(orthogonal_init_(model)(x), labels)
        self._snip(model, loss, _REPAIR_STEPS * self.settings.repair)
        self.fit(model, task, self.rates)
        return model

    def _snip(self, model: nn.Module, loss: Tensor, repair_steps: int) -> None:
        repair_isometry_(snip_(model, self.settings.density, loss), repair_steps)


class Plain(OnKernels):
    on_kernels = False

    def _snip(self, model: nn.Module, loss: Tensor, repair_steps: int) -> None:
        plain.repair_isometry(plain.snip(model, self.settings.density, loss), repair_steps)


ON_KERNELS, PLAIN = OnKernels, Plain
