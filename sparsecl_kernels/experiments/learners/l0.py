"""L0 regularisation, with a gate on each unit, each channel or each weight."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import nn

from ...baselines import pruning as plain
from ...methods import clamp_gates_, export_l0, l0_, layerwise_l0_penalty
from ...methods.pruning.narrowing import remove_dead_units_
from ...nn.l0 import GatedLayer, L0Linear
from ..data.scenarios import Scenario, Task
from .bases.learner import one_of
from .bases.pruner import Pruner, Recipe, densified

_CLOSED = -4.0  # a `log_alpha` whose gate is 0 in evaluation


@dataclass(frozen=True)
class Settings(Recipe):
    lr: float = 3e-3
    weight_decay: float = 0.01
    gates: str = one_of("input", "weight", "channel")  # with `model`, "input" means "channel"
    gate_lr: float = 0.05
    penalty: tuple[float, ...] = (0.2,)
    optimizer: str = one_of("adam", "sgd")  # of the weights
    density: float = 1.0  # the share of each layer's gates that stay open after half of the steps


class OnKernels(Pruner):
    Settings = Settings
    takes_model = True
    gated: ClassVar[Any] = L0Linear
    penalty: ClassVar[Callable[..., Any]] = staticmethod(layerwise_l0_penalty)
    clamp: ClassVar[Callable[..., Any]] = staticmethod(clamp_gates_)

    def __init__(self, scenario: Scenario, settings: Any) -> None:
        super().__init__(scenario, settings)
        layers = len(self.widths) + 1
        if settings.density < 1 and settings.gates == "weight":
            raise ValueError("density needs gates on units or channels; with gates=weight, raise the penalty")
        if settings.model or settings.gates == "channel":
            if not self.on_kernels:
                raise ValueError("the plain baseline of l0 takes gates=input or gates=weight")
            layers = len(_gated_layers(self._with_gates(self._built(dense=True))))
        if len(settings.penalty) not in (1, layers):
            raise ValueError(f"penalty must be one number or {layers}; got {len(settings.penalty)}")

    def optimizers(self, model: nn.Module) -> list[torch.optim.Optimizer]:
        chosen, named = self.settings, dict(model.named_parameters())
        gates = [named.pop(name) for name in list(named) if name.endswith("log_alpha")]
        of_gates = [{"params": gates, "lr": chosen.gate_lr, "weight_decay": 0}] if gates else []
        adam = partial(torch.optim.AdamW, lr=chosen.lr, weight_decay=chosen.weight_decay, fused=True)
        if chosen.optimizer == "adam":
            return [adam([{"params": named.values()}, *of_gates])]
        return [self.optimizer(nn.ParameterList(named.values())), *([adam(of_gates)] if gates else [])]

    def prune(self, model: nn.Module, task: Task) -> nn.Module:
        """Below a density of 1, the second half of the steps trains the exported network."""
        chosen, model = self.settings, self._with_gates(model)
        layers = _gated_layers(model)
        strengths = [each / len(task.train) for each in chosen.penalty] * (len(layers) // len(chosen.penalty))
        rates = self.rates if chosen.density == 1 else self.rates[: chosen.steps // 2]
        self.fit(model, task, rates, partial(self.penalty, model, strengths), lambda _: self.clamp(model))
        if chosen.density == 1:
            return self._export(model)
        _close_the_least_open(model, chosen.density)
        self.fit(model := self._export(model), task, self.rates[len(rates) :])
        return model

    def _with_gates(self, model: Any) -> nn.Module:
        gates = self.settings.gates
        if self.settings.model or gates == "channel":
            gates = "channel" if gates == "input" else gates
            return l0_(model, gates, droprate_init=0.2, example=self.example)
        layers = {place: layer for place, layer in enumerate(model) if isinstance(layer, nn.Linear)}
        for place, layer in layers.items():
            options = {"gates": gates, "droprate_init": 0.2 if place == min(layers) else 0.5}
            model[place] = self.gated(layer.in_features, layer.out_features, **options).to(
                layer.weight.device
            )
        return model

    def _export(self, model: nn.Module) -> nn.Module:
        return export_l0(model, self.example)


def _gated_layers(model: nn.Module) -> list[nn.Module]:
    return [each for each in model.modules() if isinstance(each, GatedLayer | plain.L0Linear)]


@torch.no_grad()
def _close_the_least_open(model: nn.Module, density: float) -> None:
    """In each layer: the penalty counts weights, so one threshold would empty the largest layers."""
    for name, gates in model.named_parameters():
        if name.endswith("log_alpha"):
            count = len(gates) - max(round(density * len(gates)), 1)
            gates[gates.argsort(stable=True)[:count]] = _CLOSED


class Plain(OnKernels):
    on_kernels = False
    takes_model = False
    gated = plain.L0Linear
    penalty = staticmethod(plain.l0_penalty)
    clamp = staticmethod(plain.clamp_gates)

    def _export(self, model: nn.Module) -> nn.Module:
        remove_dead_units_(folded := densified(model))
        return folded


ON_KERNELS, PLAIN = OnKernels, Plain
