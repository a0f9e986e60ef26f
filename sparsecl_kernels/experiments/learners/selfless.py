"""Selfless Sequential Learning: an importance method, with sparse activity."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from ...methods import Selfless
from ...methods.continual.selfless import DISCOUNTS, REGULARISERS
from ...methods.interface import MakeOptimizer
from .bases.learner import one_of
from .bases.sequential import Recipe, SequentialLearner

_STRENGTHS = {"mas": 0.02, "ewc": 30.0, "si": 20.0}  # under SGD, which diverges on a stiff penalty
_COUNTED_IMAGES = 1000  # of each task, for the share of active units


@dataclass(frozen=True)
class Settings(Recipe):
    hidden: tuple[int, ...] = (128, 128)
    batch: int = 200
    lr: float = 0.03
    optimizer: str = one_of("sgd", "adam")
    measure: str = one_of(*_STRENGTHS)
    strength: float = 0.0  # by default, one that suits the measure
    regulariser: str = one_of(*REGULARISERS)
    inhibition: float = 0.0  # by default, one that suits the regulariser
    discount: str = one_of(*DISCOUNTS)
    measured_batches: int = 0  # by default, all


class _Uncentred(nn.Module):
    """Makes black zero again, as in the paper, so that weights from the background are unimportant."""

    def __init__(self, offset: float) -> None:
        super().__init__()
        self.offset = offset

    def forward(self, x: Tensor) -> Tensor:
        return x + self.offset


class Inhibited(SequentialLearner):
    Settings = Settings
    default_scenario = "permuted-mnist"
    default_tasks = 5
    takes_model = True
    method: Selfless

    def network(self) -> nn.Module:
        if self.settings.model:
            return self.chosen_network()
        dataset = self.scenario.dataset
        return super().network().insert(0, _Uncentred(dataset.mean / dataset.deviation))

    def optimizer(self) -> MakeOptimizer | None:
        sgd = partial(torch.optim.SGD, lr=self.settings.lr, momentum=0.9, fused=True)
        return sgd if self.settings.optimizer == "sgd" else None

    def wrap(self, model: nn.Module, head: nn.Module | None) -> Selfless:
        chosen = self.settings
        return Selfless(
            model,
            head,
            measure=chosen.measure,
            strength=chosen.strength or _STRENGTHS[chosen.measure],
            regulariser=chosen.regulariser,
            inhibition=chosen.inhibition or None,
            discount=chosen.discount,
            measured_batches=chosen.measured_batches or None,
        )

    def report(self) -> dict[str, Any]:
        shares = []
        for number in range(self.scenario.tasks):
            sample = self.scenario.task(number).test.sample(_COUNTED_IMAGES, number)
            shares.append(
                self.method.active_shares(
                    list(sample.in_order(_COUNTED_IMAGES)), number if self.task_given else None
                )
            )
        return super().report() | {"active_units": list(map(fmean, zip(*shares, strict=True)))}

    def remarks(self, result: Mapping[str, Any]) -> list[str]:
        return [f"Active units, by layer: {', '.join(f'{each:.1%}' for each in result['active_units'])}"]


ON_KERNELS = PLAIN = Inhibited
