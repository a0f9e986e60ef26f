"""Training on earlier tasks' examples again: all of them, or those that a bounded buffer keeps."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from ...runtime.checks import check_integer
from ..batches import Batch, Batches, Data, Inputs
from ..interface import Criterion
from ..outputs import through
from ..samples import columns_of, from_columns
from .base import Continual


class Rehearsal(Continual):
    """Every step trains all heads on a mixture of the tasks, so one set of statistics suits them all."""

    statistics_by_task = False

    def task_parameters(self) -> list[nn.Parameter]:
        return [each for each in self.parameters() if each.requires_grad]

    def _losses(self, batches: list[Batch], tasks: list[int]) -> list[Tensor]:
        """Through the model in one batch where the shapes allow, so that normalisation sees the mixture."""
        inputs = [x for x, _ in batches]
        columns = list(map(columns_of, inputs))
        if all(_shapes(each) == _shapes(columns[0]) for each in columns):
            joined = from_columns({name: torch.cat([each[name] for each in columns]) for name in columns[0]})
            features = list(through(self.model, joined).split(list(map(len, inputs))))
        else:
            features = [through(self.model, x) for x in inputs]
        return [
            self.criterion(self.heads[task](each) if self.heads else each, y)
            for task, each, (_, y) in zip(tasks, features, batches, strict=True)
        ]


class Joint(Rehearsal):
    """Keeps each task's data, and adds a batch of every earlier task to each step: the upper bound.

    The data are no part of the state dict. After loading one afresh, pass each task's to `remember`.
    """

    def __init__(self, model: nn.Module, head: nn.Module | None = None, **options: Any) -> None:
        super().__init__(model, head, **options)
        self._earlier: list[Batches] = []
        self._streams: list[Iterator[Batch]] = []

    def remember(self, data: Data) -> None:
        """Keeps the data of the next finished task."""
        self._earlier.append(self.batches(data))

    def prepare(self, data: Batches | None) -> None:
        self._streams = []

    def batch_loss(self, x: Inputs, y: Tensor) -> Tensor:
        if len(self._earlier) != self.num_tasks:
            raise ValueError(
                f"{self.num_tasks} tasks are finished, and the data of {len(self._earlier)} are known; "
                "pass each one's to remember"
            )
        self._streams = self._streams or [each.repeated(sys.maxsize) for each in self._earlier]
        earlier = [(old.to(x.device), labels.to(x.device)) for old, labels in map(next, self._streams)]
        return torch.stack(self._losses([*earlier, (x, y)], list(range(self.num_tasks + 1)))).mean()

    def consolidate(self, data: Batches | None, validation: Batches | None) -> None:
        if data is None:
            raise ValueError("joint training keeps the task's data; pass them to end_task")
        self.remember(data)
        self._streams = []

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self._earlier, self._streams = self._earlier[: self.num_tasks], []

    def __getstate__(self) -> dict[str, Any]:
        """Generators cannot be copied."""
        return super().__getstate__() | {"_streams": []}


class Replay(Rehearsal):
    """Experience replay (Chaudhry et al., 2019): each step also trains on examples from a buffer.

    The buffer holds a uniform sample of at most `capacity` examples of all finished tasks, and is part of the
    state dict. A step draws as many as its batch has, and gives the two halves equal weight. All examples
    must have one shape.

    >>> method = sk.methods.Replay(nn.Linear(20, 2), capacity=50)
    >>> for classes in 2, 4:
    ...     labels = torch.randint(classes - 2, classes, (40,))
    ...     _ = method.learn([(torch.randn(40, 20), labels)], num_classes=classes)
    >>> method.num_stored, method(torch.randn(3, 20)).shape
    (50, torch.Size([3, 4]))
    """

    def __init__(
        self,
        model: nn.Module,
        head: nn.Module | None = None,
        *,
        capacity: int = 1000,
        criterion: Criterion = cross_entropy,
    ) -> None:
        super().__init__(model, head, criterion=criterion)
        self.capacity = check_integer("capacity", capacity, 1)
        self._example_shapes: dict[str, torch.Size] = {}  # of the open task's first batch

    @property
    def num_stored(self) -> int:
        """How many examples the buffer holds."""
        return len(self.memory.tensors.get("buffer.targets", ()))

    def prepare(self, data: Batches | None) -> None:
        self._example_shapes = {}

    def batch_loss(self, x: Inputs, y: Tensor) -> Tensor:
        self._check_shapes(x)  # now, and not after the training
        if not self.num_stored:
            return super().batch_loss(x, y)
        rows, buffer = torch.randperm(self.num_stored)[: len(y)].to(y.device), self.memory.group("buffer")
        tasks = buffer["tasks"][rows]
        groups = {task: rows[tasks == task] for task in tasks.unique().tolist()} if self.heads else {0: rows}
        inputs = from_columns(self.memory.group("buffer.inputs"))
        drawn = [(inputs[each], buffer["targets"][each]) for each in groups.values()]
        *old, new = self._losses([*drawn, (x, y)], [*groups, self.num_tasks])
        return (
            sum((loss * len(each) / len(rows) for loss, each in zip(old, groups.values(), strict=True)), new)
            / 2
        )

    def consolidate(self, data: Batches | None, validation: Batches | None) -> None:
        """Reservoir sampling: each example draws a key, and those with the largest stay."""
        if data is None:
            raise ValueError("replay fills its buffer from the task's data; pass them to end_task")
        buffer = self.memory.group("buffer")
        for x, y in data:
            self._check_shapes(x)
            new = {f"inputs.{name}": each for name, each in columns_of(x).items()} | {
                "targets": y,
                "tasks": torch.full((len(y),), self.num_tasks, device=y.device),
                "keys": torch.randint(2**62, (len(y),)).to(y.device),
            }
            if len(buffer.get("keys", ())) >= self.capacity:  # most examples lose, so spare them the copy
                if not (entering := new["keys"] > buffer["keys"].min()).any():
                    continue
                new = {name: each[entering] for name, each in new.items()}
            buffer = {name: torch.cat([buffer[name], each]) if buffer else each for name, each in new.items()}
            kept = buffer["keys"].topk(min(self.capacity, len(buffer["keys"]))).indices
            buffer = {name: each[kept] for name, each in buffer.items()}
        self.memory.set_group("buffer", buffer)

    def _check_shapes(self, x: Inputs) -> None:
        given = _shapes(columns_of(x))
        self._example_shapes = _shapes(self.memory.group("buffer.inputs")) or self._example_shapes or given
        if given != self._example_shapes:
            raise ValueError(
                f"replay needs examples of one shape, so pad texts to one length; got {given} after "
                f"{self._example_shapes}"
            )

    def extra_repr(self) -> str:
        return f"capacity={self.capacity}, {super().extra_repr()}"


def _shapes(columns: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: each.shape[1:] for name, each in columns.items()}
