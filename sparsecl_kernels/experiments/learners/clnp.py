"""CLNP: each task takes a few idle units, and earlier outputs never change."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.optim import Optimizer

from ...baselines.clnp import MaskedPerceptron
from ...methods import CLNP
from ...methods.continual.stages import Stages, Units
from .bases.sequential import Recipe, SequentialLearner


@dataclass(frozen=True)
class Settings(Recipe):
    hidden: tuple[int, ...] = (1600, 640)
    recruits: tuple[int, ...] = (160, 64)
    epochs: float = 3.0
    batch: int = 256
    lr: float = 8e-3
    l1: tuple[float, ...] = (1e-4,)
    margin: float = 0.003
    retraining: float = 3.0


class OnKernels(SequentialLearner):
    Settings = Settings
    default_scenario = "permuted-mnist"
    held_out = 0.05
    kind: ClassVar[type[CLNP]] = CLNP
    method: CLNP

    def wrap(self, model: nn.Sequential, head: nn.Module | None) -> CLNP:
        options = {name: getattr(self.settings, name) for name in ("l1", "margin", "recruits", "retraining")}
        return self.kind(model, head, retraining_lr=self.settings.lr / 2, **options)

    def report(self) -> dict[str, Any]:
        return {"capacity_left": self.method.capacity_left()}

    def remarks(self, result: Mapping[str, Any]) -> list[str]:
        return [f"Free units, by layer: {', '.join(f'{each:.1%}' for each in result['capacity_left'])}"]


class _PlainDraft(MaskedPerceptron):
    def activity_sums(self, x: Tensor, widths: Sequence[int]) -> list[Tensor]:
        return [each.sum(0) for each in self.activities(x)]

    def paste_into(self, stages: Stages, shared_output: bool) -> None:
        self.copy_to(stages.layers, shared_output)


class PlainCLNP(CLNP):
    """The same choice of units, with every product at the network's full width."""

    def update(self, optimizer: Optimizer) -> None:
        self.draft.step(optimizer, self.l1)

    def _draft(self, units: Units, stages: Stages | None = None) -> nn.Module:
        own = [each & ~active for each, active in zip(units, self._active(), strict=True)]
        return _PlainDraft((stages or self._stages(self.num_tasks)).layers, units, own)

    def _network(self, stages: Stages, units: Units) -> nn.Module:
        return MaskedPerceptron(
            [*stages.layers[:-1], copy.deepcopy(stages.layers[-1]).requires_grad_(False)], units
        )


class Plain(OnKernels):
    kind = PlainCLNP


ON_KERNELS, PLAIN = OnKernels, Plain
