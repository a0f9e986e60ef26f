"""MAML on few-shot Omniglot. It has no use for the kernels."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ...methods import MAML
from ..data.scenarios import FEW_SHOT
from .bases.few_shot import EpisodeLearner, FewShotRecipe


@dataclass(frozen=True)
class Settings(FewShotRecipe):
    steps: int = 12000
    lr: float = 3e-3
    queries: int = 3
    inner_lr: float = 0.4
    inner_steps: int = 1
    test_steps: int = 3
    first_order: bool = False


class Differentiated(EpisodeLearner):
    Settings = Settings

    def wrap(self, network: nn.Module) -> MAML:
        names = "inner_lr", "inner_steps", "test_steps", "first_order"
        return MAML(network, **{name: getattr(self.settings, name) for name in names})

    def outer_optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.method.parameters(), self.settings.lr, fused=True)

    def episode_sizes(self) -> dict[str, Any]:
        return {"shots": FEW_SHOT[self.scenario.kind].shots, "queries": self.settings.queries}


ON_KERNELS = PLAIN = Differentiated
