"""Each task in turn, with nothing against forgetting: the lower bound. It has no use for the kernels."""

from torch import nn

from ...methods import Continual
from .bases.sequential import Recipe, SequentialLearner


class Finetune(SequentialLearner):
    Settings = Recipe
    takes_model = True

    def wrap(self, model: nn.Module, head: nn.Module | None) -> Continual:
        return Continual(model, head)


ON_KERNELS = PLAIN = Finetune
