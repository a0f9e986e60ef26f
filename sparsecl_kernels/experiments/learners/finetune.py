"""Each task in turn, with nothing against forgetting: the lower bound. It has no use for the kernels."""

from dataclasses import dataclass

from torch import nn

from ...methods import Continual
from .bases.sequential import Recipe, SequentialLearner


@dataclass(frozen=True)
class Settings(Recipe):
    lr: float = 3e-4  # the best on held-out split MNIST; at the other methods' rate it forgets far more


class Finetune(SequentialLearner):
    Settings = Settings
    takes_model = True

    def wrap(self, model: nn.Module, head: nn.Module | None) -> Continual:
        return Continual(model, head)


ON_KERNELS = PLAIN = Finetune
