"""UCB on a Bayesian perceptron with a head a task."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from torch import Tensor, nn

from ...baselines import bayesian as plain
from ...methods import bayesian_
from ...methods.continual.ucb import DIVERGENCE_WEIGHT, UCB, BayesByBackprop
from ...nn.bayesian import BayesianLinear
from ...ops.gaussian import PRIOR
from ..data.scenarios import Task
from .bases.learner import one_of, perceptron
from .bases.sequential import Recipe, SequentialLearner


@dataclass(frozen=True)
class BayesianRecipe(Recipe):
    hidden: tuple[int, ...] = (1200,)
    heads: str = one_of("each", "one")
    epochs: float = 1.0
    fewest_steps: int = 400  # a small task takes more epochs
    samples: int = 1
    sigma: float = 0.01  # at the start
    divergence_weight: float = DIVERGENCE_WEIGHT


def _rho(sigma: float) -> float:
    return sigma + math.log(-math.expm1(-sigma))


def bayesian_perceptron(kind: type[BayesByBackprop], widths: Sequence[int], sigma: float) -> nn.Sequential:
    layer = plain.BayesianLinear if issubclass(kind, PlainSampling) else BayesianLinear
    return perceptron(widths, partial(layer, prior=PRIOR, rho_init=_rho(sigma)))


class BayesianLearner(SequentialLearner):
    """A subclass names its method, and the settings that are that method's arguments."""

    default_scenario = "permuted-mnist"
    takes_model = True
    kind: ClassVar[type[BayesByBackprop]]
    arguments: ClassVar[tuple[str, ...]]

    def network(self) -> nn.Module:
        if self.settings.model:
            return self.chosen_network()
        widths = self.scenario.features, *self.settings.hidden, self.scenario.num_classes
        return bayesian_perceptron(self.kind, widths, self.settings.sigma)

    def wrap(self, model: nn.Module, head: nn.Module | None) -> BayesByBackprop:
        if self.settings.model:
            bayesian_(model, rho_init=_rho(self.settings.sigma))
        names = "samples", "divergence_weight", *self.arguments
        examples = None if self.settings.boundaries else len(self.scenario.dataset.train)
        return self.kind(
            model, head, examples=examples, **{name: getattr(self.settings, name) for name in names}
        )

    def epochs(self, task: Task) -> float:
        chosen = self.settings
        return max(chosen.epochs, chosen.fewest_steps * chosen.batch / len(task.train))


class PlainSampling(BayesByBackprop):
    layer_kind = plain.BayesianLinear

    def drawn(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return plain.with_divergence(self, x)


class PlainUCB(PlainSampling, UCB):
    pass


class OnKernels(BayesianLearner):
    @dataclass(frozen=True)
    class Settings(BayesianRecipe):
        lr: float = 2e-2
        first_lr: float = 1e-3  # no sigma scales the first task's rate
        gain: float = 1.0
        constant_rate: bool = False

    kind: ClassVar[type[BayesByBackprop]] = UCB
    arguments = ("gain", "constant_rate")

    def rate(self) -> float:
        return self.settings.lr if self.method.num_tasks else self.settings.first_lr


class Plain(OnKernels):
    kind = PlainUCB
    takes_model = False


ON_KERNELS, PLAIN = OnKernels, Plain
