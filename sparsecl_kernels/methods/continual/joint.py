"""Training on all tasks so far: the upper bound of the continual methods."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..batches import Batch, Batches, Data
from .base import Continual


class Joint(Continual):
    """Keeps each task's data, and adds a batch of every earlier task to each step.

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

    def task_parameters(self) -> list[nn.Parameter]:
        return [each for each in self.parameters() if each.requires_grad]

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        if len(self._earlier) != self.num_tasks:
            raise ValueError(
                f"{self.num_tasks} tasks are finished, and the data of {len(self._earlier)} are known; "
                "pass each one's to remember"
            )
        self._streams = self._streams or [each.repeated(sys.maxsize) for each in self._earlier]
        inputs, targets = zip(*map(next, self._streams), (x, y), strict=True)
        # In one batch, so that normalisation sees the tasks together.
        outputs = self.model(torch.cat([each.to(x.device) for each in inputs])).split(list(map(len, inputs)))
        losses = [
            self.criterion(self.heads[task](each) if self.heads else each, targets[task].to(x.device))
            for task, each in enumerate(outputs)
        ]
        return torch.stack(losses).mean()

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
