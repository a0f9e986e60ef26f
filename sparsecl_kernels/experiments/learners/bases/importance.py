"""What the learners of EWC, SI and MAS share."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, fields

from torch import nn

from ....methods import Continual
from ....methods.continual.importance import ANCHORS
from .learner import one_of
from .sequential import Recipe, SequentialLearner


@dataclass(frozen=True)
class Penalty(Recipe):
    """The fields past the recipe's are the method's own options. Each method sets its `strength`."""

    strength: float = 1.0
    decay: float = 1.0
    anchors: str = one_of(*ANCHORS)
    measured_batches: int = 0  # by default, all


class ImportanceLearner(SequentialLearner):
    method_class: Callable[..., Continual]
    takes_model = True

    def wrap(self, model: nn.Module, head: nn.Module | None) -> Continual:
        recipe = {field.name for field in fields(Recipe)}
        options = {name: value for name, value in asdict(self.settings).items() if name not in recipe}
        return self.method_class(
            model, head, **options | {"measured_batches": options["measured_batches"] or None}
        )
