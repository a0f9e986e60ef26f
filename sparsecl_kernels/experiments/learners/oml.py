"""OML on Omniglot."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from ...baselines.meta_learning import unrolled_head
from ...methods import OML, Episode
from ...methods.meta.base import MetaLearner
from .bases.meta_learner import MetaRecipe, PretrainedLearner


@dataclass(frozen=True)
class Settings(MetaRecipe):
    strides: tuple[int, ...] = ()


class OnKernels(PretrainedLearner):
    Settings = Settings
    kind: ClassVar[type] = OML

    def build(self) -> MetaLearner:
        network, features = self.convolutions(self.settings.channels, self.settings.strides)
        return self.around(features, network)


class PlainOML(OML):
    head: nn.Linear

    def adapted_logits(self, episode: Episode) -> Tensor:
        features = self.encoder(torch.cat([episode.x, episode.outer_x]))
        learned, outer = features.split([len(episode.x), len(episode.outer_x)])
        return unrolled_head(self.head, learned, episode.y, outer, self.inner_lr, self.rule != "first-order")


class Plain(OnKernels):
    kind = PlainOML
    on_kernels = False


ON_KERNELS, PLAIN = OnKernels, Plain
