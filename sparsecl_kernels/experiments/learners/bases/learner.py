"""What the runner asks of a method."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, TypeAdapter, ValidationError
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from ....methods.batches import Batch
from ...data.scenarios import Scenario, Task

Tensors = dict[str, Tensor]

WRONG_TASK = -1


class Learner(ABC):
    """A method on a scenario. It is built, and learns each task, under a seed of its own.

    What it has learned comes in two parts. What `learn` returns is written once and never changes; `state`
    is written anew after each task. A resumed run passes all of the first to `keep`, then the second to
    `load_state`, and must then be where an unbroken run would be.
    """

    # A frozen dataclass, whose fields `--set` changes. Numbers must be positive, unless the default is 0.
    Settings: ClassVar[type]
    default_scenario: ClassVar[str]
    # On that scenario, if not its own usual number.
    default_tasks: ClassVar[int | None] = None
    # Settings under which the plain PyTorch baseline does the same thing.
    comparable_settings: ClassVar[Mapping[str, str]] = {}

    # Whether `learn` leaves the learner as it was and ignores earlier tasks, so that ranks can share them.
    independent = False
    # Whether it makes one network for one task, so that any scenario is taken whole.
    single_task: ClassVar[bool] = False
    # The scenarios that it can learn, if not all.
    only_scenarios: ClassVar[tuple[str, ...]] = ()
    # How often `pretrain` is called before the first task.
    stages = 0

    def __init__(self, scenario: Scenario, settings: Any) -> None:
        self.scenario, self.settings = scenario, settings

    @property
    def task_given(self) -> bool:
        """Whether `predict` relies on being told the task."""
        return False

    def pretrain(self, stage: int) -> Tensors:
        """Takes one stage, and returns all that `load_pretrained` needs to go on from there."""
        raise NotImplementedError

    def load_pretrained(self, state: Tensors) -> None:
        raise NotImplementedError

    @abstractmethod
    def learn(self, task: Task) -> Tensors:
        """Trains on `task.train`, and returns what the task adds for good."""

    def keep(self, added: Tensors) -> None:  # noqa: B027
        """Takes in what `learn` returned, here or on another rank, for each task in turn, on the CPU."""

    def state(self) -> Tensors:
        return {}

    def load_state(self, state: Tensors) -> None:  # noqa: B027
        pass

    @abstractmethod
    def predict(self, x: Tensor, task: int) -> Tensor:
        """Labels for a test batch from `task`, or WRONG_TASK where the task had to be found and was not."""

    @abstractmethod
    def finished_model(self) -> nn.Module:
        """What is saved at the end, and measured."""

    def report(self) -> dict[str, Any]:
        """Further entries for result.json."""
        return {}

    def costs(self) -> dict[str, float]:
        """Further entries, in seconds or bytes, that the suite compares."""
        return {}

    def remarks(self, result: Mapping[str, Any]) -> list[str]:
        """Lines about those entries, for the command to print."""
        return []


def parse_settings(kind: type, texts: Mapping[str, str]) -> Any:
    """Each text is read as its default's type. A field's metadata may list its `choices`."""
    fields = {field.name: field for field in dataclasses.fields(kind)}
    if unknown := sorted(texts.keys() - fields.keys()):
        raise ValueError(f"--set takes {', '.join(fields)} for this method; got {unknown[0]!r}")
    return kind(**{name: _parsed(fields[name], text) for name, text in texts.items()})


def one_of(*choices: str) -> Any:
    """A setting whose default is the first."""
    return dataclasses.field(default=choices[0], metadata={"choices": choices})


def _type_of(field: dataclasses.Field[Any]) -> Any:
    default: Any = field.default
    if choices := field.metadata.get("choices"):
        by_lower_case = {each.lower(): each for each in choices}
        return Annotated[
            Literal[choices], BeforeValidator(lambda text: by_lower_case.get(text.lower(), text))
        ]
    if isinstance(default, bool):
        return bool
    if isinstance(default, tuple):
        each: Any = PositiveFloat if default and isinstance(default[0], float) else PositiveInt
        return Annotated[tuple[each, ...], BeforeValidator(lambda text: text.split(","))]
    return Annotated[type(default), Field(gt=0) if default else Field(ge=0)]


def _parsed(field: dataclasses.Field[Any], text: str) -> Any:
    try:
        return TypeAdapter(_type_of(field), config={"allow_inf_nan": False}).validate_python(text)
    except ValidationError as error:
        raise ValueError(f"--set {field.name}={text}: {error.errors()[0]['msg']}") from None


def perceptron(widths: Sequence[int], layer: Any = nn.Linear) -> nn.Sequential:
    """`layer(inputs, outputs)` makes each layer, and ReLUs lie between."""
    layers = [module for sizes in pairwise(widths) for module in (layer(*sizes), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers[:-1])


def train(model: nn.Module, optimizer: torch.optim.Optimizer, batches: Iterable[Batch], steps: int) -> None:
    """On the cross-entropy, with the optimiser's rates falling to 0 along a cosine."""
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    model.train()
    for x, labels in batches:
        optimizer.zero_grad()
        cross_entropy(model(x), labels).backward()
        optimizer.step()
        schedule.step()
    model.eval()
