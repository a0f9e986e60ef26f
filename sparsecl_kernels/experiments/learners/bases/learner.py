"""What the runner asks of a method."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, TypeAdapter, ValidationError
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from ....io.checkpoint import load
from ....methods.batches import Batch
from ...data.augmentation import Augmentation
from ...data.scenarios import Scenario, Task, View
from ...networks import build

Tensors = dict[str, Tensor]

WRONG_TASK = -1
_STREAM_SPREAD = 0.2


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

    # Whether `learn` leaves the learner as it was and ignores earlier tasks, so that ranks can share them.
    independent = False
    # Whether it makes one network for one task, so that any scenario is taken whole.
    single_task: ClassVar[bool] = False
    # The scenarios that it can learn, if not all.
    only_scenarios: ClassVar[tuple[str, ...]] = ()
    # Whether it can train the network that the setting `model` names.
    takes_model: ClassVar[bool] = False
    # Whether it can still be tested on a task after the next. If not, each task keeps its first score.
    keeps_tasks: ClassVar[bool] = True
    # How often `pretrain` is called before the first task.
    stages = 0

    def __init__(self, scenario: Scenario, settings: Any) -> None:
        self.scenario, self.settings = scenario, settings
        self.augmentation = self._chosen_augmentation()
        if any(self.augmentation) and not scenario.has_neighbours:
            raise ValueError("crop and flip need pictures; these inputs are flat or permuted")

    def _chosen_augmentation(self) -> Augmentation:
        return Augmentation(getattr(self.settings, "crop", 0), getattr(self.settings, "flip", False))

    def augmented(self, view: View) -> View:
        """Under the settings `crop`, `flip` and `channels_last`."""
        channels_last = getattr(self.settings, "channels_last", False)
        return dataclasses.replace(view, augmentation=self.augmentation, channels_last=channels_last)

    def autocast(self) -> torch.autocast:
        """Under the setting `bfloat16`."""
        return torch.autocast(self.scenario.device.type, torch.bfloat16, self.settings.bfloat16)

    def chosen_network(self, outputs: int | None = None) -> nn.Module:
        """A fresh one of the setting `model`, on the CPU, by default with an output for each class."""
        return build(self.settings.model, self.scenario.image_shape, outputs or self.scenario.num_classes)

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

    def restored(self, path: Path) -> nn.Module:
        """`finished_model` from its file, in a learner that has learned nothing."""
        return load(self.finished_model(), path)

    def scores(self, model: nn.Module, x: Tensor, task: int | None) -> Tensor:
        """`(batch, outputs)` from the finished model, with the task's classes first."""
        return model(x, task) if self.task_given else model(x)

    def report(self) -> dict[str, Any]:
        """Further entries for result.json."""
        return {}

    def costs(self) -> dict[str, float]:
        """Further entries, in seconds or bytes, that the suite compares."""
        return {}

    def remarks(self, result: Mapping[str, Any]) -> list[str]:
        """Lines about those entries, for the command to print."""
        return []


def parse_settings(kind: type, texts: Mapping[str, str], recorded: Mapping[str, Any] = {}) -> Any:
    """Each text is read as its default's type, and the other fields are as `recorded` in run.json, if there.

    A field's metadata may list its `choices`.
    """
    fields = {field.name: field for field in dataclasses.fields(kind)}
    if unknown := sorted(texts.keys() - fields.keys()):
        raise ValueError(f"--set takes {', '.join(fields)} for this method; got {unknown[0]!r}")
    given = {name: recorded[name] for name in fields if name in recorded} | dict(texts)
    return kind(**{name: _parsed(fields[name], text) for name, text in given.items()})


def one_of(*choices: str) -> Any:
    """A setting whose default is the first."""
    return dataclasses.field(default=choices[0], metadata={"choices": choices})


def _type_of(field: dataclasses.Field[Any]) -> Any:
    default: Any = field.default
    if choices := field.metadata.get("choices"):
        by_lower_case = {each.lower(): each for each in choices}
        return Annotated[
            Literal[choices], BeforeValidator(lambda text: by_lower_case.get(str(text).lower(), text))
        ]
    if isinstance(default, bool | str):
        return type(default)
    if isinstance(default, tuple):
        each: Any = PositiveFloat if default and isinstance(default[0], float) else PositiveInt
        return Annotated[tuple[each, ...], BeforeValidator(_items)]
    return Annotated[type(default), Field(gt=0) if default else Field(ge=0)]


def _items(value: Any) -> Any:
    return value.split(",") if isinstance(value, str) else value


def _parsed(field: dataclasses.Field[Any], text: Any) -> Any:
    try:
        return TypeAdapter(_type_of(field), config={"allow_inf_nan": False}).validate_python(text)
    except ValidationError as error:
        raise ValueError(f"--set {field.name}={text}: {error.errors()[0]['msg']}") from None


def stream_length(steps: float) -> int:
    """About so many. Tasks of one length would give their boundaries away to a learner that counts steps."""
    return max(round(steps) + round(steps * _STREAM_SPREAD * (2 * float(torch.rand(())) - 1)), 1)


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
