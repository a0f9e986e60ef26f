"""Memory-aware synapses."""

from dataclasses import dataclass

from ...methods import MAS
from ...methods.continual.importance import STRENGTHS
from .bases.importance import ImportanceLearner, Penalty
from .bases.sequential import InPlainTorch


@dataclass(frozen=True)
class Settings(Penalty):
    strength: float = STRENGTHS["mas"]


class OnKernels(ImportanceLearner):
    Settings = Settings
    method_class = MAS


class Plain(InPlainTorch, OnKernels):
    pass


ON_KERNELS, PLAIN = OnKernels, Plain
