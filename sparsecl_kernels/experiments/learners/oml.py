"""OML on Omniglot."""

from dataclasses import dataclass
from typing import ClassVar

from ...methods import OML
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


class Plain(OnKernels):
    """The same algebra, with torch's `topk` and a dense head in place of the winners' kernels."""

    on_kernels = False


ON_KERNELS, PLAIN = OnKernels, Plain
