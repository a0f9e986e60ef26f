"""Synaptic intelligence."""

from dataclasses import dataclass

from ...methods import SI
from ...methods.continual.importance import STRENGTHS
from .bases.importance import ImportanceLearner, Penalty
from .bases.sequential import InPlainTorch


@dataclass(frozen=True)
class Settings(Penalty):
    strength: float = STRENGTHS["si"]
    damping: float = 0.1


class OnKernels(ImportanceLearner):
    Settings = Settings
    method_class = SI


class Plain(InPlainTorch, OnKernels):
    pass


ON_KERNELS, PLAIN = OnKernels, Plain
