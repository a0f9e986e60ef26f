"""What the learners share that run a `Continual` method."""

import time
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean, median
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ....methods.batches import Batch
from ....methods.continual.base import Continual
from ....methods.continual.task_free import TaskFree
from ....methods.interface import MakeOptimizer
from ....runtime.timer import time_contenders
from ...data.scenarios import Scenario, Task, View
from ...networks import with_head_last
from .learner import Learner, Tensors, one_of, perceptron, stream_length

_TIMED_BATCH = 256
_TIMED_TASKS = 10
_STREAM = "stream."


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
    channels_last: bool = False
    bfloat16: bool = False
    statistics_by_task: bool = True
    boundaries: bool = True  # without them, the tasks come as one stream, at a constant rate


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
        if settings.heads == "each" or (
            settings.heads == "usual" and scenario.kind == "split" and settings.boundaries
        ):
            model = with_head_last(model, scenario.image_shape)
            head = model.pop(-1)
        self.method = self.wrap(model, head).to(scenario.device).eval()
        self.method.statistics_by_task &= settings.statistics_by_task
        self._step_seconds: list[float] = []
        self.stream = None if settings.boundaries else TaskFree(self.method, optimizer=self._stream_optimizer)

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

    def epochs(self, task: Task) -> float:
        return self.settings.epochs

    def rate(self) -> float:
        """Of the method's next task."""
        return self.settings.lr

    def _stream_optimizer(self, parameters: list[nn.Parameter]) -> Optimizer:
        return make(parameters) if (make := self.optimizer()) else self.method.optimizer(self.rate())

    def learn(self, task: Task) -> Tensors:
        with self.autocast():
            seconds = self._feed(self.stream, task) if self.stream else self._learn_whole(task)
        return {"step_seconds": torch.tensor(seconds)}

    def _feed(self, stream: TaskFree, task: Task) -> float:
        steps = stream_length(self.epochs(task) * len(task.train) / self.settings.batch)
        clock = time.perf_counter()
        stream.feed(self.augmented(task.train).shuffled(self.settings.batch, steps))
        if task.number == self.scenario.tasks - 1:
            stream.close()
        return (time.perf_counter() - clock) / steps

    def _learn_whole(self, task: Task) -> float:
        chosen, train, validation = self.settings, task.train, None
        if self.held_out:
            count = max(round(self.held_out * len(train)), 1)
            rows = train.sample(len(train), task.number).rows
            validation = Passes(replace(train, rows=rows[:count]), chosen.batch)
            train = replace(train, rows=rows[count:])
        self.method.learn(
            Passes(self.augmented(train), chosen.batch),
            validation,
            epochs=self.epochs(task),
            lr=self.rate(),
            anneal=chosen.anneal,
            optimizer=self.optimizer(),
        )
        return self.method.step_seconds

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

    def report(self) -> dict[str, Any]:
        return {"tasks_found": self.method.num_tasks} if self.stream else {}

    def state(self) -> Tensors:
        streamed = self.stream.state_dict() if self.stream else {}
        state = self.method.state_dict() | {_STREAM + name: each for name, each in streamed.items()}
        return {name: each.contiguous() for name, each in state.items()}

    def load_state(self, state: Tensors) -> None:
        streamed = {
            name.removeprefix(_STREAM): state.pop(name) for name in list(state) if name.startswith(_STREAM)
        }
        self.method.load_state_dict(state)
        if self.stream:
            self.stream.load_state_dict(streamed)

    def predict(self, x: Tensor, task: int) -> Tensor:
        return self.method(x, task if self.task_given else None).argmax(1)

    def finished_model(self) -> nn.Module:
        return self.method
