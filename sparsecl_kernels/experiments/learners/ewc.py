"""Elastic weight consolidation."""

from dataclasses import dataclass

from ...methods import EWC
from ...methods.continual.importance import STRENGTHS
from .bases.importance import ImportanceLearner, Penalty


@dataclass(frozen=True)
class Settings(Penalty):
    strength: float = STRENGTHS["ewc"]


class Penalised(ImportanceLearner):
    Settings = Settings
    method_class = EWC


ON_KERNELS = PLAIN = Penalised
