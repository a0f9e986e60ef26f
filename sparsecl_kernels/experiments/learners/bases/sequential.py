"""What the learners share that run a `Continual` method."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean, median
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ....methods.batches import Batch
from ....methods.continual.base import Continual
from ....methods.interface import MakeOptimizer
from ....runtime.backend import use_backend
from ....runtime.timer import time_contenders
from ...data.scenarios import Scenario, Task, View
from ...networks import with_head_last
from .learner import Learner, Tensors, one_of, perceptron

_TIMED_BATCH = 256
_TIMED_TASKS = 10


@dataclass(frozen=True)
class Recipe:
    hidden: tuple[int, ...] = (256, 256)
    heads: str = one_of("usual", "one", "each")  # usually one a task on split scenarios, else one in all
    epochs: float = 4.0
    batch: int = 128
    lr: float = 3e-3
    anneal: bool = True
    model: str = ""
    crop: int = 0
    flip: bool = False


@dataclass(frozen=True)
class Passes:
    """The batches of a view, in a new order each time."""

    view: View
    size: int

    def __len__(self) -> int:
        return -(-len(self.view) // self.size)

    def __iter__(self) -> Iterator[Batch]:
        return replace(self.view, rows=self.view.rows[torch.randperm(len(self.view))]).in_order(self.size)


class SequentialLearner(Learner):
    """A subclass has `Settings` that extend `Recipe`, and `wrap`."""

    default_scenario = "split-mnist"
    # The share of each task's training images that the method gets as validation data instead.
    held_out: ClassVar[float] = 0.0

    def __init__(self, scenario: Scenario, settings: Any) -> None:
        super().__init__(scenario, settings)
        model, head = self.network(), None
        if settings.heads == "each" or (settings.heads == "usual" and scenario.kind == "split"):
            model = with_head_last(model, scenario.image_shape)
            head = model.pop(-1)
        self.method = self.wrap(model, head).to(scenario.device).eval()
        self._step_seconds: list[float] = []

    @property
    def task_given(self) -> bool:
        return self.method.needs_task

    def network(self) -> Any:
        """With its output layer, which may become the head."""
        if self.settings.model:
            return self.chosen_network()
        return perceptron((self.scenario.features, *self.settings.hidden, self.scenario.num_classes))

    @abstractmethod
    def wrap(self, model: Any, head: nn.Module | None) -> Continual:
        """The method around the network."""

    def optimizer(self) -> MakeOptimizer | None:
        """In place of the method's own."""
        return None

    def schedule(self, task: Task) -> tuple[float, float]:
        """The epochs and the rate of a task."""
        return self.settings.epochs, self.settings.lr

    def learn(self, task: Task) -> Tensors:
        chosen, train, validation = self.settings, task.train, None
        if self.held_out:
            count = max(round(self.held_out * len(train)), 1)
            rows = train.sample(len(train), task.number).rows
            validation = Passes(replace(train, rows=rows[:count]), chosen.batch)
            train = replace(train, rows=rows[count:])
        epochs, lr = self.schedule(task)
        self.method.learn(
            Passes(self.augmented(train), chosen.batch),
            validation,
            epochs=epochs,
            lr=lr,
            anneal=chosen.anneal,
            optimizer=self.optimizer(),
        )
        return {"step_seconds": torch.tensor(self.method.step_seconds)}

    def keep(self, added: Tensors) -> None:
        self._step_seconds.append(float(added["step_seconds"]))

    @torch.no_grad()
    def costs(self) -> dict[str, float]:
        """A training step and inference on one task, as means over the tasks; and the masks, if any."""
        tasks = range(0, self.scenario.tasks, -(-self.scenario.tasks // _TIMED_TASKS))
        times = []
        for number in tasks:
            x, _ = next(self.scenario.task(number).test.in_order(_TIMED_BATCH))
            rounds = time_contenders({"task": partial(self.predict, x, number)}, x.device, budget=0)
            times.append(median(rounds["task"]))
        found = {"step_seconds": fmean(self._step_seconds), "inference_seconds": fmean(times)}
        masks = self.method.memory.group("masks").values()
        return found | ({"mask_bytes": sum(each.nbytes for each in masks)} if masks else {})

    def state(self) -> Tensors:
        return {name: each.contiguous() for name, each in self.method.state_dict().items()}

    def load_state(self, state: Tensors) -> None:
        self.method.load_state_dict(state)

    def predict(self, x: Tensor, task: int) -> Tensor:
        return self.method(x, task if self.task_given else None).argmax(1)

    def finished_model(self) -> nn.Module:
        return self.method


class InPlainTorch(SequentialLearner):
    """A baseline's first base, for a method whose reference route is just what a careful user would write."""

    def learn(self, task: Task) -> Tensors:
        with use_backend("reference"):
            return super().learn(task)
