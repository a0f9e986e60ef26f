"""CLNP: each task takes a few idle units, and earlier outputs never change."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ...methods import CLNP
from ...runtime.checks import check_fraction
from .bases.sequential import Recipe, SequentialLearner


@dataclass(frozen=True)
class Settings(Recipe):
    hidden: tuple[int, ...] = (1600, 640)
    recruits: tuple[int, ...] = (160, 64)
    share: float = 0.0  # of each layer's units, in the place of `recruits`; with `model`, 1 / tasks
    epochs: float = 3.0
    batch: int = 256
    lr: float = 8e-3
    l1: tuple[float, ...] = (1e-4,)
    margin: float = 0.003
    retraining: float = 3.0


class OnKernels(SequentialLearner):
    Settings = Settings
    default_scenario = "permuted-mnist"
    held_out = 0.05
    takes_model = True
    method: CLNP

    def wrap(self, model: nn.Sequential, head: nn.Module | None) -> CLNP:
        chosen, example = self.settings, torch.zeros(2, *self.scenario.image_shape)
        options = {name: getattr(chosen, name) for name in ("l1", "margin", "recruits", "retraining")}
        if chosen.share or (chosen.model and chosen.recruits == Settings.recruits):
            share = chosen.share or 1 / self.scenario.tasks
            check_fraction("share", share)
            widths = CLNP(model, head, example=example).widths
            options["recruits"] = [max(int(share * width), 1) for width in widths]
        return CLNP(model, head, retraining_lr=chosen.lr / 2, example=example, **options)

    def report(self) -> dict[str, Any]:
        return {"capacity_left": self.method.capacity_left()}

    def remarks(self, result: Mapping[str, Any]) -> list[str]:
        return [f"Free units, by layer: {', '.join(f'{each:.1%}' for each in result['capacity_left'])}"]


# Its narrow networks are dense, so it runs on no kernel of ours.
ON_KERNELS = PLAIN = OnKernels
