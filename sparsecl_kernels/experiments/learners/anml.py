"""ANML on Omniglot."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ...baselines.meta_learning import unrolled_network
from ...methods import ANML, Episode
from ...methods.meta.base import MetaLearner
from .bases.meta_learner import MetaRecipe, PretrainedLearner


@dataclass(frozen=True)
class Settings(MetaRecipe):
    channels: tuple[int, ...] = (16, 32, 256)
    gate_channels: tuple[int, ...] = (8, 8, 16)
    steps: int = 5000
    classes: int = 2
    shots: int = 1
    queries: int = 8
    remember: int = 96


class OnKernels(PretrainedLearner):
    Settings = Settings
    kind: ClassVar[type] = ANML

    def build(self) -> MetaLearner:
        prediction, features = self.convolutions(self.settings.channels)
        modulator, inputs = self.convolutions(self.settings.gate_channels)
        return self.around(features, prediction, modulator.append(nn.Linear(inputs, features)))


class PlainANML(ANML):
    head: nn.Linear
    encoder: Any

    def adapted_logits(self, episode: Episode) -> Tensor:
        encoder, x = self.encoder, torch.cat([episode.x, episode.outer_x])
        parts = encoder.representation, self.head, encoder.selected
        return unrolled_network(
            *parts, x, encoder.gates(x), episode.y, self.inner_lr, self.rule != "first-order"
        )


class Plain(OnKernels):
    kind = PlainANML
    on_kernels = False


ON_KERNELS, PLAIN = OnKernels, Plain
