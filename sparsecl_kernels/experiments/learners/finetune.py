"""Each task in turn, with nothing against forgetting: the lower bound. It has no use for the kernels."""

from torch import nn

from ...methods import Continual
from .bases.sequential import Recipe, SequentialLearner


class Finetune(SequentialLearner):
    Settings = Recipe

    def wrap(self, model: nn.Sequential, head: nn.Module | None) -> Continual:
        return Continual(model, head)


ON_KERNELS = PLAIN = Finetune
