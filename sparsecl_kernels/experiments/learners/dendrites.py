"""Active Dendrites on a perceptron with one head, which is never told the task."""

from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

from torch import nn
from torch.optim import Optimizer

from ...baselines import dendritic as plain
from ...methods.continual.dendrites import Dendrites
from ...nn.winners import WinnersLinear
from .bases.learner import one_of
from .bases.sequential import Recipe, SequentialLearner


@dataclass(frozen=True)
class DendriticRecipe(Recipe):
    hidden: tuple[int, ...] = (2048, 2048)
    heads: str = one_of("one", "each")
    epochs: float = 3.0
    batch: int = 256
    lr: float = 8e-4
    segments: int = 0  # 0 is one a task
    density: float = 0.5
    percent_on: float = 0.05
    whole_segments: bool = False


class PlainDendrites(Dendrites):
    layer_kind = plain.DendriticLinear

    def update(self, optimizer: Optimizer) -> None:
        for layer in self.layers:
            layer.mask_gradient()
        optimizer.step()


class OnKernels(SequentialLearner):
    Settings = DendriticRecipe
    default_scenario = "permuted-mnist"
    kind: ClassVar[type[Dendrites]] = Dendrites
    head_kind: ClassVar[type[WinnersLinear | nn.Linear]] = WinnersLinear

    def network(self) -> nn.Sequential:
        return self.network_for(
            self.scenario.features, self.scenario.num_classes, self.scenario.tasks, self.settings
        )

    @classmethod
    def network_for(cls, features: int, classes: int, tasks: int, chosen: DendriticRecipe) -> nn.Sequential:
        if chosen.percent_on > 1:
            raise ValueError(f"percent_on must be at most 1; got {chosen.percent_on}")
        shared = {
            "segments": chosen.segments or tasks,
            "context_features": features,
            "density": chosen.density,
        }
        layers, active = [], features
        for inputs, outputs in pairwise((features, *chosen.hidden)):
            k = max(round(chosen.percent_on * outputs), 1)
            layers.append(cls.kind.layer_kind(inputs, outputs, input_density=active / inputs, k=k, **shared))
            active = k
        # Scaled as the hidden layers are. At torch's scale, a sixth of this, it forgets twice as much.
        head, bound = cls.head_kind(chosen.hidden[-1], classes), (active * chosen.density) ** -0.5
        nn.init.uniform_(head.weight, -bound, bound)
        return nn.Sequential(nn.Flatten(), *layers, head)

    def wrap(self, model: nn.Sequential, head: nn.Module | None) -> Dendrites:
        return self.kind(model, head, whole_segments=self.settings.whole_segments)


class Plain(OnKernels):
    kind, head_kind = PlainDendrites, nn.Linear


ON_KERNELS, PLAIN = OnKernels, Plain
