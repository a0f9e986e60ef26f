"""Selfless Sequential Learning: an importance method, with sparse activity."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from torch import nn

from ...methods import Selfless
from ...methods.importance import STRENGTHS
from ...methods.selfless import DISCOUNTS, REGULARISERS
from ..learner import one_of
from ..sequential import InPlainTorch, Recipe, SequentialLearner

_COUNTED_IMAGES = 1000  # of each task, for the share of active units


@dataclass(frozen=True)
class Settings(Recipe):
    hidden: tuple[int, ...] = (128, 128)
    batch: int = 200
    measure: str = one_of(*STRENGTHS)
    strength: float = 0.0  # by default, one that suits the measure
    regulariser: str = one_of(*REGULARISERS)
    inhibition: float = 0.0  # by default, one that suits the regulariser
    discount: str = one_of(*DISCOUNTS)


class OnKernels(SequentialLearner):
    Settings = Settings
    default_scenario = "permuted-mnist"
    default_tasks = 5
    method: Selfless

    def wrap(self, model: nn.Sequential, head: nn.Module | None) -> Selfless:
        chosen = self.settings
        return Selfless(
            model,
            head,
            measure=chosen.measure,
            strength=chosen.strength or None,
            regulariser=chosen.regulariser,
            inhibition=chosen.inhibition or None,
            discount=chosen.discount,
        )

    def report(self) -> dict[str, Any]:
        shares = []
        for number in range(self.scenario.tasks):
            sample = self.scenario.task(number).test.sample(_COUNTED_IMAGES, number)
            shares.append(self.method.active_shares(list(sample.in_order(_COUNTED_IMAGES)), number))
        return {"active_units": list(map(fmean, zip(*shares, strict=True)))}

    def remarks(self, result: Mapping[str, Any]) -> list[str]:
        return [f"Active units, by layer: {', '.join(f'{each:.1%}' for each in result['active_units'])}"]


class Plain(InPlainTorch, OnKernels):
    pass


ON_KERNELS, PLAIN = OnKernels, Plain
