"""An Early-Bird ticket of a small convolutional network."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...baselines.selection import topk_mask
from ...methods import EarlyBird
from ..data.scenarios import Task
from .bases.pruner import Pruner, Recipe


@dataclass(frozen=True)
class Settings(Recipe):
    channels: tuple[int, ...] = (16, 32)
    hidden: tuple[int, ...] = (64,)
    steps: int = 2000
    batch: int = 128
    lr: float = 0.1
    density: float = 0.5
    penalty: float = 1e-4
    every: int = 25
    tolerance: float = 0.1


class OnKernels(Pruner):
    Settings = Settings
    takes_model = True
    searcher = EarlyBird

    def dense_network(self, widths: Sequence[int]) -> nn.Sequential:
        inputs, height, width = self.scenario.image_shape
        convolutions, layers = len(self.settings.channels), list[nn.Module]()
        for outputs in widths[:convolutions]:
            layers += [nn.Conv2d(inputs, outputs, 5, 2, 2), nn.BatchNorm2d(outputs), nn.ReLU()]
            inputs, height, width = outputs, (height + 1) // 2, (width + 1) // 2
        layers.append(nn.Flatten())
        inputs *= height * width
        for outputs in widths[convolutions:]:
            layers += [nn.Linear(inputs, outputs), nn.ReLU()]
            inputs = outputs
        return nn.Sequential(*layers, nn.Linear(inputs, self.scenario.num_classes))

    def prune(self, model: nn.Module, task: Task) -> nn.Module:
        """If the mask has not settled after half of the steps, it is taken as it is."""
        chosen = self.settings
        search = self.searcher(model, chosen.density, tolerance=chosen.tolerance, example=self.example)
        taken = self.fit(
            model,
            task,
            self.rates[: chosen.steps // 2],
            lambda: chosen.penalty * search.penalty(),
            lambda step: step % chosen.every == 0 and search.settled(),
        )
        self.figures["pruned_at_step"] = taken
        self.fit(search.prune(), task, self.rates[taken:])
        return model

    def remarks(self, result: Mapping[str, Any]) -> list[str]:
        lines = super().remarks(result)
        if "pruned_at_step" in result:
            lines.append(f"Pruned to widths {result['widths']} at step {result['pruned_at_step']}")
        return lines


class _PlainSearch(EarlyBird):
    def _mask(self) -> Tensor:
        scales = torch.cat(list(self._scores().values()))
        return topk_mask(scales, round(self.density * len(scales)))

    def _distance(self, first: Tensor, second: Tensor) -> float:
        return float((first != second).float().mean())


class Plain(OnKernels):
    on_kernels = False
    searcher = _PlainSearch


ON_KERNELS, PLAIN = OnKernels, Plain
