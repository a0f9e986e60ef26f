"""All tasks so far together: the upper bound. It has no use for the kernels."""

from torch import nn

from ...methods import Joint
from .bases.learner import Tensors
from .bases.sequential import Passes, Recipe, SequentialLearner


class Together(SequentialLearner):
    Settings = Recipe
    takes_model = True
    method: Joint

    def wrap(self, model: nn.Module, head: nn.Module | None) -> Joint:
        if not self.settings.boundaries:
            raise ValueError("joint keeps each task's data, so it needs boundaries=true")
        return Joint(model, head)

    def load_state(self, state: Tensors) -> None:
        super().load_state(state)
        for number in range(self.method.num_tasks):
            self.method.remember(
                Passes(self.augmented(self.scenario.task(number).train), self.settings.batch)
            )


ON_KERNELS = PLAIN = Together
