"""Piggyback: the first task trains a dense backbone, and each later one a mask over it and a head."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...baselines.supermask import Piggyback
from ...io.checkpoint import load
from ...methods import SupSup, piggyback_
from ...methods.outputs import output_layer
from ..data.scenarios import Scenario, Task
from .bases.learner import Learner, Tensors, perceptron, train


@dataclass(frozen=True)
class Settings:
    hidden: tuple[int, ...] = (300, 100)
    steps: int = 500
    batch: int = 128
    lr: float = 1e-3
    model: str = ""
    crop: int = 0
    flip: bool = False


class OnKernels(Learner):
    Settings = Settings
    default_scenario = "split-mnist"
    task_given = True
    takes_model = True

    def __init__(self, scenario: Scenario, settings: Any) -> None:
        super().__init__(scenario, settings)
        widths = scenario.features, *settings.hidden, scenario.num_classes
        self.backbone: Any = (self.chosen_network() if settings.model else perceptron(widths)).to(
            scenario.device
        )
        self.masked: Any = None

    def _over_backbone(self) -> Any:
        head = output_layer(self.backbone)
        model = piggyback_(self.backbone, filter_fn=lambda layer, _: layer is not head)
        return SupSup(model, self.scenario.num_classes)

    def _train(self, model: nn.Module, task: Task) -> None:
        chosen = self.settings
        optimizer = torch.optim.Adam(model.parameters(), chosen.lr, fused=True)
        train(model, optimizer, self.augmented(task.train).shuffled(chosen.batch, chosen.steps), chosen.steps)

    def learn(self, task: Task) -> Tensors:
        if self.masked is None:
            self._train(self.backbone, task)
            return self.backbone.state_dict()
        self.masked.begin_task()
        self._train(self.masked, task)
        return self.masked.task_state()

    def keep(self, added: Tensors) -> None:
        if self.masked is None:  # the first task's mask keeps everything
            self.backbone.load_state_dict(added)
            self.masked = self._over_backbone()
            self.masked.begin_task()
            added = self.masked.task_state()
        self.masked.abandon_task()
        self.masked.add_task(added)

    def predict(self, x: Tensor, task: int) -> Tensor:
        return self.masked(x, task).argmax(1)

    def finished_model(self) -> nn.Module:
        return self.masked

    def restored(self, path: Path) -> nn.Module:
        return load(self._over_backbone(), path)


class Plain(OnKernels):
    takes_model = False

    def _over_backbone(self) -> Any:
        return Piggyback([layer for layer in self.backbone if isinstance(layer, nn.Linear)])


ON_KERNELS, PLAIN = OnKernels, Plain
