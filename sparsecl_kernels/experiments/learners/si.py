"""Synaptic intelligence."""

from dataclasses import dataclass

from torch import nn

from ...methods import SI, Continual
from ...methods.importance import ANCHORS, STRENGTHS
from ..learner import one_of
from ..sequential import InPlainTorch, Recipe, SequentialLearner


@dataclass(frozen=True)
class Settings(Recipe):
    strength: float = STRENGTHS["si"]
    decay: float = 1.0
    anchors: str = one_of(*ANCHORS)
    damping: float = 0.1


class OnKernels(SequentialLearner):
    Settings = Settings

    def wrap(self, model: nn.Sequential, head: nn.Module | None) -> Continual:
        chosen = self.settings
        return SI(
            model,
            head,
            strength=chosen.strength,
            decay=chosen.decay,
            anchors=chosen.anchors,
            damping=chosen.damping,
        )


class Plain(InPlainTorch, OnKernels):
    pass


ON_KERNELS, PLAIN = OnKernels, Plain
