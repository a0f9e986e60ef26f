"""Memory-aware synapses."""

from dataclasses import dataclass

from ...methods import MAS
from ...methods.continual.importance import STRENGTHS
from .bases.importance import ImportanceLearner, Penalty


@dataclass(frozen=True)
class Settings(Penalty):
    strength: float = STRENGTHS["mas"]


class Penalised(ImportanceLearner):
    Settings = Settings
    method_class = MAS


ON_KERNELS = PLAIN = Penalised
