"""L0 regularisation, with a gate on each unit or on each weight."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import nn

from ...baselines import pruning as plain
from ...methods import clamp_gates_, export_l0, layerwise_l0_penalty
from ...methods.pruning.narrowing import remove_dead_units_
from ...nn.l0 import L0Linear
from ..data.scenarios import Scenario, Task
from .bases.learner import one_of
from .bases.pruner import Pruner, Recipe, densified


@dataclass(frozen=True)
class Settings(Recipe):
    lr: float = 3e-3
    weight_decay: float = 0.01
    gates: str = one_of("input", "weight")
    gate_lr: float = 0.05
    penalty: tuple[float, ...] = (0.2,)


class OnKernels(Pruner):
    Settings = Settings
    gated: ClassVar[Any] = L0Linear
    penalty: ClassVar[Callable[..., Any]] = staticmethod(layerwise_l0_penalty)
    clamp: ClassVar[Callable[..., Any]] = staticmethod(clamp_gates_)

    def __init__(self, scenario: Scenario, settings: Any) -> None:
        super().__init__(scenario, settings)
        if len(settings.penalty) not in (1, layers := len(self.widths) + 1):
            raise ValueError(f"penalty must be one number or {layers}; got {len(settings.penalty)}")

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        chosen, named = self.settings, dict(model.named_parameters())
        gates = [named.pop(name) for name in list(named) if name.endswith("log_alpha")]
        groups = [{"params": named.values()}, {"params": gates, "lr": chosen.gate_lr, "weight_decay": 0}]
        return torch.optim.AdamW(groups, chosen.lr, weight_decay=chosen.weight_decay, fused=True)

    def prune(self, model: nn.Sequential, task: Task) -> nn.Module:
        chosen = self.settings
        layers = {place: layer for place, layer in enumerate(model) if isinstance(layer, nn.Linear)}
        for place, layer in layers.items():
            options = {"gates": chosen.gates, "droprate_init": 0.2 if place == min(layers) else 0.5}
            model[place] = self.gated(layer.in_features, layer.out_features, **options).to(
                layer.weight.device
            )
        strengths = [each / len(task.train) for each in chosen.penalty] * (len(layers) // len(chosen.penalty))
        self.fit(
            model, task, self.rates, partial(self.penalty, model, strengths), lambda _: self.clamp(model)
        )
        return self._export(model)

    def _export(self, model: nn.Sequential) -> nn.Module:
        return export_l0(model)


class Plain(OnKernels):
    on_kernels = False
    gated = plain.L0Linear
    penalty = staticmethod(plain.l0_penalty)
    clamp = staticmethod(plain.clamp_gates)

    def _export(self, model: nn.Sequential) -> nn.Module:
        remove_dead_units_(folded := densified(model))
        return folded


ON_KERNELS, PLAIN = OnKernels, Plain
