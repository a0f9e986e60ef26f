"""Any continual method, on a stream of batches that does not say where one task ends and the next begins."""

from collections import deque
from collections.abc import Iterable, Mapping
from statistics import fmean, pstdev
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...runtime.checks import check_integer, checked_positive
from ..batches import Batch, unpacked
from ..interface import ContinualMethod, MakeOptimizer, check_optimizer
from ..optimizer_state import load_optimizer_state, optimizer_state
from ..samples import columns_of, from_columns


class TaskFree:
    """Trains `method` on a stream, and ends a task where the loss jumps (after Aljundi et al., 2019b).

    A batch is surprising if its loss is `tolerance` standard deviations above the mean of the last `window`
    steps. It is held back. After `patience` such batches in a row the task ends on the last `window` batches,
    and the next begins with those that were held. A drift gives no jump, so a task also ends after `every`
    steps, if that is given. `lr` and `optimizer` are as for `learn`, but the rate is constant.

    >>> stream = sk.methods.TaskFree(sk.methods.MAS(nn.Linear(2, 2)), lr=0.1, window=20)
    >>> for labels in [0, 1], [1, 0]:
    ...     stream.feed([(torch.eye(2), torch.tensor(labels))] * 60)
    >>> stream.method.num_tasks
    1
    """

    def __init__(
        self,
        method: ContinualMethod,
        *,
        lr: float = 1e-3,
        optimizer: MakeOptimizer | None = None,
        window: int = 50,
        tolerance: float = 5.0,
        patience: int = 3,
        every: int | None = None,
    ) -> None:
        if not isinstance(method, ContinualMethod):
            raise TypeError(f"method must be a continual method, such as MAS; got {type(method).__name__}")
        if method.needs_task:
            raise ValueError(
                f"this {type(method).__name__} must be told the task at test time, and a stream names none; "
                "use a method that has one head for all tasks"
            )
        check_optimizer(optimizer)
        self.method, self.lr, self._make_optimizer = method, checked_positive("lr", lr), optimizer
        self.window, self.patience = (
            check_integer("window", window, 2, 2**31),
            check_integer("patience", patience, 1),
        )
        self.tolerance = checked_positive("tolerance", tolerance)
        self.every = None if every is None else check_integer("every", every, 1)
        self._recent: deque[Batch] = deque(maxlen=self.window)
        self._losses: deque[float] = deque(maxlen=self.window)
        self._held: list[Batch] = []
        self._optimizer: Optimizer | None = None
        self._steps = 0  # of the open task

    def feed(self, batches: Iterable[Any]) -> None:
        """Learns from batches in any form that `learn` takes. The stream may go on in later calls."""
        method = self.method
        method._start_training()
        try:
            for batch in batches:
                x, y, _ = unpacked(batch, method.model)
                self._observe((x.to(method.device), y.to(method.device)))
        finally:
            method.eval()

    def close(self) -> None:
        """Trains on any batches that are held back, and ends the open task. Call it at the stream's end."""
        self.method._start_training()
        self._train_on_held()
        self._end_task()
        self.method.eval()

    def _observe(self, batch: Batch) -> None:
        if not self.method.task_is_open:
            self.method.begin_task([batch])
        loss = self.method.loss(*batch)
        if self._is_surprising(loss.item()):
            self._held.append(batch)
            if len(self._held) == self.patience:
                self._end_task()
                self.method.begin_task(self._held)
                self._train_on_held()
        elif self._held:  # they were outliers
            self._held.append(batch)
            self._train_on_held()
        else:
            self._train(batch, loss)
        if self.every is not None and self._steps >= self.every and not self._held:
            self._end_task()

    def _is_surprising(self, loss: float) -> bool:
        losses = self._losses
        return len(losses) == self.window and loss > fmean(losses) + self.tolerance * pstdev(losses)

    def _train(self, batch: Batch, loss: Tensor) -> None:
        self.method._descend(loss, self._task_optimizer(), None)
        self._recent.append(batch)
        self._losses.append(loss.item())
        self._steps += 1

    def _train_on_held(self) -> None:
        while self._held:
            self._train(batch := self._held.pop(0), self.method.loss(*batch))

    def _task_optimizer(self) -> Optimizer:
        if self._optimizer is None:
            make, method = self._make_optimizer, self.method
            self._optimizer = method.optimizer(self.lr) if make is None else make(method.task_parameters())
        return self._optimizer

    def _end_task(self) -> None:
        if self._recent:
            self.method.end_task(list(self._recent))
            self._recent.clear()
            self._losses.clear()
            self._optimizer, self._steps = None, 0

    def state_dict(self) -> dict[str, Tensor]:
        """With the method's own, all that is needed to go on. It holds the last `window` batches."""
        state = {
            "losses": torch.tensor(self._losses, dtype=torch.float64),
            "progress": torch.tensor([self._steps, len(self._recent), len(self._held)]),
        }
        for place, (x, y) in enumerate([*self._recent, *self._held]):
            state |= {f"inputs.{place}.{name}": each for name, each in columns_of(x).items()}
            state[f"targets.{place}"] = y
        return state | (optimizer_state(self._optimizer, "optimizer.") if self._optimizer else {})

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Load the method's first."""

        def group(prefix: str) -> dict[str, Tensor]:
            return {key.removeprefix(prefix): state[key].clone() for key in state if key.startswith(prefix)}

        (self._steps, recent, held), device = state["progress"].tolist(), self.method.device
        batches = [
            (from_columns(group(f"inputs.{place}.")).to(device), state[f"targets.{place}"].to(device))
            for place in range(recent + held)
        ]
        self._recent, self._held = deque(batches[:recent], self.window), batches[recent:]
        self._losses, self._optimizer = deque(state["losses"].tolist(), self.window), None
        if self._steps:
            load_optimizer_state(self._task_optimizer(), state, "optimizer.")
