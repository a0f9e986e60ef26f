"""Memory-aware synapses."""

from dataclasses import dataclass

from torch import nn

from ...methods import MAS, Continual
from ...methods.importance import ANCHORS, STRENGTHS
from ..learner import one_of
from ..sequential import InPlainTorch, Recipe, SequentialLearner


@dataclass(frozen=True)
class Settings(Recipe):
    strength: float = STRENGTHS["mas"]
    decay: float = 1.0
    anchors: str = one_of(*ANCHORS)


class OnKernels(SequentialLearner):
    Settings = Settings

    def wrap(self, model: nn.Sequential, head: nn.Module | None) -> Continual:
        chosen = self.settings
        return MAS(model, head, strength=chosen.strength, decay=chosen.decay, anchors=chosen.anchors)


class Plain(InPlainTorch, OnKernels):
    pass


ON_KERNELS, PLAIN = OnKernels, Plain
