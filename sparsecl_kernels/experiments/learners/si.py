"""Synaptic intelligence."""

from dataclasses import dataclass

from ...methods import SI
from ...methods.continual.importance import STRENGTHS
from .bases.importance import ImportanceLearner, Penalty


@dataclass(frozen=True)
class Settings(Penalty):
    strength: float = STRENGTHS["si"]
    damping: float = 0.1


class Penalised(ImportanceLearner):
    Settings = Settings
    method_class = SI


ON_KERNELS = PLAIN = Penalised
