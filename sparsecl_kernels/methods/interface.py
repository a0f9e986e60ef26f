"""What all methods that learn tasks one after another offer: one training loop, and its parts."""

import copy
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from ..runtime.checks import check_callable, check_module, checked_positive
from ..runtime.torch_compat import unscale_and_check
from ..surgery.calling import evaluating, train_unfrozen
from .batches import Batches, Data, Inputs, accuracy, as_inputs, check_tasks, task_numbers, unpacked

Criterion = Callable[[Tensor, Tensor], Tensor]
MakeOptimizer = Callable[[list[nn.Parameter]], Optimizer]

BATCH_SIZE = 128


class ContinualMethod(nn.Module, ABC):
    """The base of `Continual` and of `SupSup`."""

    num_tasks: int  # that have ended, and so the number of the open one
    _scaler: GradScaler | None = None  # of the present call of `learn`

    def __init__(self, model: nn.Module, criterion: Criterion) -> None:
        super().__init__()
        check_module("model", model)
        check_callable("criterion", criterion)
        self.model, self.criterion = model, criterion
        self.task_is_open = False
        self.step_seconds = math.nan  # on average, in the latest call of `learn`

    @property
    def device(self) -> torch.device:
        """That of the parameters."""
        return next(self.parameters()).device

    @property
    def needs_task(self) -> bool:
        """Whether a call must name the task."""
        return False

    @property
    def _heeds_task_numbers(self) -> bool:
        """Those that batches carry. Streams for one shared classifier often give every task the number 0."""
        return self.needs_task

    def learn(
        self,
        data: Data,
        validation: Data | None = None,
        *,
        num_classes: int | None = None,
        epochs: float = 1,
        batch_size: int = BATCH_SIZE,
        lr: float = 1e-3,
        optimizer: MakeOptimizer | None = None,
        anneal: bool = True,
        scaler: GradScaler | None = None,
    ) -> int:
        """Learns one task, and returns its number, from 0. The model is left in evaluation mode.

        `data` is a `Dataset`, or a `DataLoader` or list of batches, in any form that `loss` takes.
        `num_classes` is as for `begin_task`. `optimizer` makes one from the parameters; by default it is the
        method's own, at the rate `lr`. With `anneal` the rates fall to 0 along a cosine. `scaler` is for
        float16 autocast. An error puts everything back as it was before the call.
        """
        epochs, lr = checked_positive("epochs", epochs), checked_positive("lr", lr)
        check_optimizer(optimizer)
        _check_scaler(scaler)
        batches = self.batches(data, batch_size)
        batches = batches.of_task(self.num_tasks) if self._heeds_task_numbers else batches
        held_out = self._batches(validation, batch_size)
        self._check_closed()
        before, self._scaler = copy.deepcopy(self.state_dict()), scaler
        modes = {module: module.training for module in self.modules()}
        try:
            self.begin_task(batches, **{} if num_classes is None else {"num_classes": num_classes})
            chosen = self.optimizer(lr) if optimizer is None else optimizer(self.task_parameters())
            steps, clock = math.ceil(epochs * len(batches)), time.perf_counter()
            self.fit(batches, chosen, steps, anneal)
            self.step_seconds = (time.perf_counter() - clock) / steps
            return self.end_task(batches, held_out)
        except Exception:
            self.load_state_dict(before)
            for module, mode in modes.items():
                module.training = mode
            raise
        finally:
            self._scaler = None

    def fit(self, batches: Batches, optimizer: Optimizer, steps: int, anneal: bool) -> None:
        """The training loop."""
        peaks = [group["lr"] for group in optimizer.param_groups]
        self._start_training()
        for step, (x, y) in enumerate(batches.repeated(steps)):
            for group, peak in zip(optimizer.param_groups, peaks, strict=True):
                group["lr"] = peak * (1 + math.cos(math.pi * step / steps)) / 2 if anneal else peak
            self._descend(self.loss(x, y), optimizer, self._scaler)
        self.eval()

    def _start_training(self) -> None:
        train_unfrozen(self)

    def _descend(self, loss: Tensor, optimizer: Optimizer, scaler: GradScaler | None) -> None:
        optimizer.zero_grad()
        if scaler is None:
            loss.backward()
            self.step(optimizer)
        else:
            scaler.scale(loss).backward()
            self.step(optimizer, scaler)
            scaler.update()
        torch.clear_autocast_cache()  # under the caller's autocast, it holds the old weights

    @abstractmethod
    def begin_task(self, data: Data | None = None, *, num_classes: int | None = None) -> None:
        """Opens the next task."""

    @abstractmethod
    def end_task(self, data: Data | None = None, validation: Data | None = None) -> int:
        """Closes the open task, and returns its number."""

    def loss(self, x: Any, y: Any = None, task: int | Tensor | None = None) -> Tensor:
        """A scalar, for a batch of the open task: `loss(x, y)`, `loss(x, y, task)` or `loss(mapping)`.

        `x` is a tensor `(batch, ...)` or a mapping of them. A mapping alone has the targets as its `labels`.
        """
        if y is None and isinstance(x, Mapping):
            x, y, task = unpacked(x, self.model)
        if task is not None and self._heeds_task_numbers:
            check_tasks(task_numbers(task, len(y)), self.num_tasks)
        return self.batch_loss(as_inputs(x, self.model), y)

    def batch_loss(self, x: Inputs, y: Tensor) -> Tensor:
        """`loss` of inputs and targets `(batch, ...)`, after its checks."""
        return self.criterion(self._logits(x, None), y)

    def step(self, optimizer: Optimizer, scaler: GradScaler | None = None) -> None:
        """Takes the place of `optimizer.step()`, or of `scaler.step(optimizer)`."""
        _check_scaler(scaler)
        if scaler is None or unscale_and_check(scaler, optimizer):
            self.update(optimizer)

    def update(self, optimizer: Optimizer) -> None:
        """`step`, once the gradients are unscaled."""
        optimizer.step()

    def accuracy(self, data: Data, task: int | None = None) -> float:
        """The share of `data` whose largest output is its target. `task` overrides the batches' own."""
        heeded = task is None and self._heeds_task_numbers
        batches = (((x, tasks if heeded else task), y) for x, y, tasks in self.batches(data).with_tasks())
        with evaluating(self):
            return accuracy(lambda given: self._logits(*given), batches)

    def _logits(self, x: Inputs, task: int | Tensor | None) -> Tensor:
        return self(x) if task is None else self(x, task)

    def batches(self, data: Data, size: int = BATCH_SIZE) -> Batches:
        """The data on the model's device."""
        return Batches(data, size, self.device, self.model)

    def task_parameters(self) -> list[nn.Parameter]:
        """What the open task trains."""
        return [each for each in self.parameters() if each.requires_grad]

    def optimizer(self, lr: float) -> Optimizer:
        """The one that `learn` takes by default."""
        return torch.optim.Adam(self.task_parameters(), lr, fused=True)

    def _check_closed(self) -> None:
        if self.task_is_open:
            raise ValueError("a task is still open; call end_task before the next")

    def _batches(self, data: Data | None, size: int = BATCH_SIZE) -> Batches | None:
        return data if data is None or isinstance(data, Batches) else self.batches(data, size)


def check_optimizer(optimizer: object) -> None:
    if optimizer is not None and not callable(optimizer):
        raise TypeError(
            "optimizer must make one from the parameters, as partial(torch.optim.SGD, lr=0.1) does; "
            f"got {type(optimizer).__name__}"
        )


def _check_scaler(scaler: object) -> None:
    if not isinstance(scaler, GradScaler | None):
        raise TypeError(f"scaler must be a torch.amp.GradScaler or None; got {type(scaler).__name__}")
