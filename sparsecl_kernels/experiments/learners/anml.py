"""ANML on Omniglot."""

from dataclasses import dataclass
from typing import ClassVar

from torch import nn

from ...methods import ANML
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


class Plain(OnKernels):
    """The same algebra, with torch's `topk` and a dense head in place of the winners' kernels."""

    on_kernels = False


ON_KERNELS, PLAIN = OnKernels, Plain
