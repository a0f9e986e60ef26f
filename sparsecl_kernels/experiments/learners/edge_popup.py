"""Edge-popup: the best subnetwork of a random one. Later tasks retrain the same scores."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...baselines.supermask import SupermaskLinear as PlainLinear
from ...methods import edge_popup_
from ...nn.supermask import SupermaskLinear
from ...runtime.checks import check_fraction
from ..data.scenarios import Scenario, Task
from .bases.learner import Learner, Tensors, perceptron, train


@dataclass(frozen=True)
class Settings:
    hidden: tuple[int, ...] = (300, 100)
    density: float = 0.5
    steps: int = 4000
    batch: int = 128
    lr: float = 0.1
    weight_decay: float = 1e-4
    model: str = ""
    crop: int = 0
    flip: bool = False


class OnKernels(Learner):
    Settings = Settings
    default_scenario = "mnist"
    takes_model = True

    def __init__(self, scenario: Scenario, settings: Any) -> None:
        super().__init__(scenario, settings)
        check_fraction("density", settings.density)
        self.model = (
            self._network((scenario.features, *settings.hidden, scenario.num_classes))
            .to(scenario.device)
            .eval()
        )

    def _network(self, widths: tuple[int, ...]) -> nn.Module:
        dense = self.chosen_network() if self.settings.model else perceptron(widths)
        return edge_popup_(dense, self.settings.density)

    def learn(self, task: Task) -> Tensors:
        chosen = self.settings
        optimizer = torch.optim.SGD(
            self.model.parameters(), chosen.lr, 0.9, weight_decay=chosen.weight_decay, fused=True
        )
        batches = self.augmented(task.train).shuffled(chosen.batch, chosen.steps)
        train(self.model, optimizer, batches, chosen.steps)
        return {}

    def state(self) -> Tensors:
        return self.model.state_dict()

    def load_state(self, state: Tensors) -> None:
        self.model.load_state_dict(state)

    def predict(self, x: Tensor, task: int) -> Tensor:
        return self.model(x).argmax(1)

    def finished_model(self) -> nn.Module:
        for layer in self.model.modules():
            if isinstance(layer, SupermaskLinear):
                layer.freeze()
        return self.model


class Plain(OnKernels):
    takes_model = False

    def _network(self, widths: tuple[int, ...]) -> nn.Module:
        return perceptron(widths, partial(PlainLinear.signed, density=self.settings.density))

    def finished_model(self) -> nn.Module:
        layers = [layer for layer in self.model.modules() if isinstance(layer, PlainLinear)]
        return nn.ParameterList(layer.masked_weight().detach() for layer in layers)


ON_KERNELS, PLAIN = OnKernels, Plain
