"""What the learners share that meta-learn on Omniglot's background, then adapt to each episode afresh."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import TensorDataset

from ....methods.meta.episodes import Episodes
from ....methods.meta.few_shot import FewShotLearner
from ....methods.optimizer_state import load_optimizer_state, optimizer_state
from ...data.scenarios import FEW_SHOT, Scenario, Task
from .learner import Learner, Tensors

_STEPS_A_STAGE = 100


@dataclass(frozen=True)
class FewShotRecipe:
    channels: tuple[int, ...] = (64, 64, 64, 64)
    batch: int = 4  # episodes
    anneal: bool = True
    rotations: bool = True  # each quarter turn of a background character is a class of its own
    model: str = ""


class EpisodeLearner(Learner):
    """A subclass has `Settings` that extend `FewShotRecipe` with `steps` and `lr`."""

    only_scenarios = tuple(FEW_SHOT)
    default_scenario = only_scenarios[0]
    takes_model = True
    keeps_tasks = False

    def __init__(self, scenario: Scenario, settings: Any) -> None:
        super().__init__(scenario, settings)
        network = self.chosen_network() if settings.model else self._convolutions()
        self.method = self.wrap(network).to(scenario.device)
        self.optimizer = self.outer_optimizer()
        self.stages, self.latest = -(-settings.steps // _STEPS_A_STAGE), network
        if scenario.earlier:  # a finished run is loaded without it
            x, y = next(scenario.whole(scenario.earlier).in_order(len(scenario.earlier)))
            turns = range(4 if settings.rotations else 1)
            images, labels = [x.rot90(turn, (2, 3)) for turn in turns], [4 * y + turn for turn in turns]
            data = TensorDataset(torch.cat(images), torch.cat(labels))
            self.episodes = Episodes(data, classes=scenario.num_classes, remember=0, **self.episode_sizes())

    @abstractmethod
    def wrap(self, network: nn.Module) -> FewShotLearner: ...

    @abstractmethod
    def outer_optimizer(self) -> Optimizer: ...

    @abstractmethod
    def episode_sizes(self) -> dict[str, Any]:
        """The `shots` and `queries` of meta-training."""

    def _convolutions(self) -> nn.Sequential:
        """The papers': 3x3 with a stride of 2, each normalised by the batch that it is given."""
        model, (inputs, side, _) = nn.Sequential(), self.scenario.image_shape
        for outputs in self.settings.channels:
            norm = nn.BatchNorm2d(outputs, track_running_stats=False)
            model.extend([nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False), norm, nn.ReLU()])
            inputs, side = outputs, -(-side // 2)
        return model.extend([nn.Flatten(), nn.Linear(inputs * side * side, self.scenario.num_classes)])

    def pretrain(self, stage: int) -> Tensors:
        chosen = self.settings
        for step in range(chosen.steps)[stage * _STEPS_A_STAGE :][:_STEPS_A_STAGE]:
            self.optimizer.param_groups[0]["lr"] = chosen.lr * (1 - chosen.anneal * step / chosen.steps)
            self.method.meta_train(self.episodes, self.optimizer, 1, chosen.batch)
        return self.method.state_dict() | optimizer_state(self.optimizer, "outer.")

    def load_pretrained(self, state: Tensors) -> None:
        load_optimizer_state(self.optimizer, state, "outer.")
        self.method.load_state_dict({name: state[name] for name in self.method.state_dict()})

    def learn(self, task: Task) -> Tensors:
        self.latest = self.method.adapted(*next(task.train.in_order(len(task.train))))
        return {}

    def predict(self, x: Tensor, task: int) -> Tensor:
        return self.latest(x).argmax(1)

    def finished_model(self) -> nn.Module:
        return self.method

    def scores(self, model: nn.Module, x: Tensor, task: int | None) -> Tensor:
        raise ValueError("this model knows no classes yet; give model.adapted some inputs and their labels")
