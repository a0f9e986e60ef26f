"""Elastic weight consolidation."""

from dataclasses import dataclass

from ...methods import EWC
from ...methods.continual.importance import STRENGTHS
from .bases.importance import ImportanceLearner, Penalty
from .bases.sequential import InPlainTorch


@dataclass(frozen=True)
class Settings(Penalty):
    strength: float = STRENGTHS["ewc"]


class OnKernels(ImportanceLearner):
    Settings = Settings
    method_class = EWC


class Plain(InPlainTorch, OnKernels):
    pass


ON_KERNELS, PLAIN = OnKernels, Plain
