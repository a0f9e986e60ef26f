"""A task's data as batches that can be gone through again and again, and accuracy over them."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from ..runtime.checks import check_integer
from .samples import Samples

Inputs = Any  # a tensor, or `Samples` of named ones, which index and split as a tensor does
Batch = tuple[Inputs, Tensor]
Data = Dataset[Any] | Iterable[Any]

_TARGETS = "labels", "label", "targets", "target", "y"  # in a mapping, the first of these that it has
_EMPTY = "data must hold at least one example; got none"


def unpacked(batch: Any, model: nn.Module | None = None) -> tuple[Inputs, Tensor, Tensor | None]:
    """The inputs, the targets and any task numbers of `(x, y)`, `(x, y, task)` or a mapping."""
    parts = batch
    if isinstance(batch, Mapping):
        named = dict(batch)
        if not (keys := [key for key in _TARGETS if key in named]):
            raise ValueError(f"a batch must name its targets {' or '.join(_TARGETS)}; it has {list(named)}")
        parts = named, named.pop(keys[0]), named.pop("task", None)
    if isinstance(parts, Sequence) and len(parts) in (2, 3):
        x, y, task = [*parts, None][:3]
        if isinstance(x, Tensor | Mapping | Samples) and isinstance(y, Tensor) and y.dim():
            tasks = None if task is None else task_numbers(task, len(y))
            return as_inputs(x, model), y, tasks
    raise TypeError(
        "data must give batches: pairs of tensors (inputs, targets), triples (inputs, targets, task), or "
        f"mappings with labels; got {batch!r:.80}"
    )


def task_numbers(task: Any, count: int) -> Tensor:
    is_tensor = isinstance(task, Tensor)
    numbers = task if is_tensor else torch.tensor(check_integer("a batch's task", task, 0))
    if numbers.is_floating_point() or numbers.shape not in ((), (count,)):
        raise ValueError(
            f"a batch's task must be an integer, or one for each of its {count} examples; "
            f"got {numbers.dtype} of shape {tuple(numbers.shape)}"
        )
    return numbers.expand(count)


def as_inputs(x: Any, model: nn.Module | None) -> Inputs:
    """Named inputs go to the model by name. A lone one is its first input, unless it names a later one."""
    if not isinstance(x, Mapping):
        return x
    later = [] if model is None else list(inspect.signature(model.forward).parameters)[1:]
    if len(x) == 1 and x.keys().isdisjoint(later):
        return next(iter(x.values()))
    return Samples.of((), dict(x))


class Batches:
    """`(inputs, targets)` on `device`. A `Dataset` is shuffled and cut to `size`; other data come batched."""

    def __init__(self, data: Data, size: int, device: torch.device, model: nn.Module | None = None) -> None:
        self.size, self.device, self._model = check_integer("batch_size", size, 1), device, model
        if isinstance(data, Iterator | Tensor | Mapping | str) or not isinstance(data, Dataset | Iterable):
            raise TypeError(
                "data must be a Dataset, a DataLoader or a list of batches, which can be read more than "
                f"once; got {type(data).__name__}"
            )
        if _has_length(data) and not len(data):  # type: ignore[arg-type]
            raise ValueError(_EMPTY)
        if isinstance(data, Dataset) and type(data) is not TensorDataset:
            data = DataLoader(data, size, shuffle=not isinstance(data, IterableDataset))
        self._data: Any = data
        self._task: int | None = None

    def of_task(self, task: int) -> "Batches":
        """The same, but it refuses a batch that carries another task's number."""
        batches = copy.copy(self)
        batches._task = task
        return batches

    def __iter__(self) -> Iterator[Batch]:
        for x, y, tasks in self.with_tasks():
            if self._task is not None:
                check_tasks(tasks, self._task)
            yield x, y

    def with_tasks(self) -> Iterator[tuple[Inputs, Tensor, Tensor | None]]:
        """Each batch, and its task numbers `(batch,)` if it has any."""
        batches, empty = self._data, True
        if isinstance(batches, TensorDataset):  # a DataLoader would fetch each example by itself
            batches = map(batches.__getitem__, torch.randperm(len(batches)).split(self.size))
        for batch in batches:
            x, y, tasks = unpacked(batch, self._model)
            empty = False
            yield x.to(self.device), y.to(self.device), tasks
        if empty:
            raise ValueError(_EMPTY)

    def __len__(self) -> int:
        return self._length

    @cached_property
    def _length(self) -> int:
        if isinstance(self._data, TensorDataset):
            return -(-len(self._data) // self.size)
        return len(self._data) if _has_length(self._data) else sum(1 for _ in self)

    def repeated(self, steps: int) -> Iterator[Batch]:
        """So many batches, from as many passes as that takes."""
        return islice((batch for _ in range(steps) for batch in self), steps)


def check_tasks(tasks: Tensor | None, task: int) -> None:
    if tasks is not None and (tasks != task).any():
        raise ValueError(
            f"a batch of task {int(tasks[tasks != task][0])} came while task {task} is learned; number the "
            "tasks from 0 in the order of learning, or leave the numbers out"
        )


def _has_length(data: Data) -> bool:
    """A `DataLoader` claims one even over a stream."""
    return isinstance(data, Sized) and (not isinstance(data, DataLoader) or isinstance(data.dataset, Sized))


@torch.no_grad()
def accuracy(classifier: Callable[[Inputs], Tensor], batches: Iterable[Batch]) -> float:
    hits = []
    for x, labels in batches:
        predicted = classifier(x).argmax(1)
        if labels.is_floating_point() or labels.shape != predicted.shape:
            raise ValueError(
                f"accuracy needs class numbers of shape {tuple(predicted.shape)} as targets; "
                f"got {labels.dtype} of shape {tuple(labels.shape)}"
            )
        hits.append((predicted == labels).flatten())
    return float(torch.cat(hits).cpu().double().mean())
