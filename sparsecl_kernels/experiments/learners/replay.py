"""Experience replay from a bounded buffer: the class-incremental baseline. It has no use for the kernels."""

from dataclasses import dataclass

from torch import nn

from ...methods import Replay
from .bases.sequential import Recipe, SequentialLearner


@dataclass(frozen=True)
class Settings(Recipe):
    epochs: float = 1.0
    capacity: int = 1000


class Replaying(SequentialLearner):
    Settings = Settings
    default_scenario = "incremental-mnist"
    takes_model = True

    def wrap(self, model: nn.Module, head: nn.Module | None) -> Replay:
        return Replay(model, head, capacity=self.settings.capacity)


ON_KERNELS = PLAIN = Replaying
