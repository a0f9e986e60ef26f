"""Reptile on few-shot Omniglot. It has no use for the kernels."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ...methods import Reptile
from .bases.few_shot import EpisodeLearner, FewShotRecipe


@dataclass(frozen=True)
class Settings(FewShotRecipe):
    channels: tuple[int, ...] = (32, 32, 32, 32)
    steps: int = 2400
    batch: int = 5  # with one episode a step, noise swamps the meta-gradient
    lr: float = 1.0
    shots: int = 15  # in meta-training; the scenario sets those of the test
    inner_lr: float = 4e-3
    inner_steps: int = 3
    inner_batch: int = 25
    test_steps: int = 5


class Interpolated(EpisodeLearner):
    Settings = Settings

    def wrap(self, network: nn.Module) -> Reptile:
        names = "inner_lr", "inner_steps", "inner_batch", "test_steps"
        return Reptile(network, **{name: getattr(self.settings, name) for name in names})

    def outer_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.method.parameters(), self.settings.lr)

    def episode_sizes(self) -> dict[str, Any]:
        return {"shots": self.settings.shots, "queries": 0}


ON_KERNELS = PLAIN = Interpolated
