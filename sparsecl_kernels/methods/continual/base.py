"""What the methods that learn tasks one after another share: a few hooks, and one training loop."""

import copy
import math
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim import Optimizer

from ...runtime.checks import check_callable, check_integer, check_module, checked_positive
from ...surgery.calling import evaluating, train_unfrozen
from ..batches import Batches, Data, accuracy
from .memory import Memory

Criterion = Callable[[Tensor, Tensor], Tensor]
MakeOptimizer = Callable[[list[nn.Parameter]], Optimizer]

_BATCH_SIZE = 128
_COUNTERS = "num_tasks", "task_is_open"


class Continual(nn.Module):
    """Learns tasks one after another in `model`. By itself it is fine-tuning, which forgets.

    With `head`, `model` gives features, and each task reads them through a head of its own: the first
    through that one, and the later ones through copies that are drawn afresh.

    Call `learn` for each task. Or, in your own loop: `begin_task`, a new optimiser on `task_parameters()`,
    `loss(x, y).backward()` and `step(optimizer)` for each batch, then `end_task`.

    A method overrides what it needs of `prepare`, `outputs`, `loss`, `step` and `consolidate`, and puts what
    it learns beside the weights in `memory`.

    >>> method = sk.methods.Continual(nn.Linear(20, 16), head=nn.Linear(16, 4))
    >>> method.learn([(torch.randn(32, 20), torch.randint(4, (32,)))])
    0
    """

    def __init__(
        self, model: nn.Module, head: nn.Module | None = None, *, criterion: Criterion = cross_entropy
    ) -> None:
        super().__init__()
        check_module("model", model)
        if not isinstance(head, nn.Module | None):
            raise TypeError(f"head must be a torch.nn.Module or None; got {type(head).__name__}")
        check_callable("criterion", criterion)
        self.model, self.criterion = model, criterion
        self.heads = nn.ModuleList([] if head is None else [head])
        if next(self.parameters(), None) is None:
            raise ValueError("model must have parameters to learn; got none")
        self.memory = Memory(self.device)
        self.num_tasks, self.task_is_open = 0, False  # an open task's number is `num_tasks`
        self.step_seconds = math.nan  # on average, in the latest call of `learn`
        self._new_head: list[Tensor] = []  # as `begin_task` drew it

    @property
    def device(self) -> torch.device:
        """That of the parameters."""
        return next(self.parameters()).device

    @property
    def needs_task(self) -> bool:
        """Whether `forward` must be told the task."""
        return bool(self.heads)

    def learn(
        self,
        data: Data,
        validation: Data | None = None,
        *,
        epochs: float = 1,
        batch_size: int = _BATCH_SIZE,
        lr: float = 1e-3,
        optimizer: MakeOptimizer | None = None,
        anneal: bool = True,
    ) -> int:
        """Learns one task, and returns its number, from 0. The model is left in evaluation mode.

        `data` is a `Dataset` of `(input, target)`, or a `DataLoader` or list of such batches. `optimizer`
        makes one from the parameters; by default it is the method's own, at the rate `lr`. With `anneal`
        the rates fall to 0 along a cosine. An error puts everything back as it was before the call.
        """
        epochs, lr = checked_positive("epochs", epochs), checked_positive("lr", lr)
        if optimizer is not None and not callable(optimizer):
            raise TypeError(
                "optimizer must make one from the parameters, as partial(torch.optim.SGD, lr=0.1) does; "
                f"got {type(optimizer).__name__}"
            )
        batches = self.batches(data, batch_size)
        held_out = self._batches(validation, batch_size)
        self._check_closed()
        before = copy.deepcopy(self.state_dict())
        try:
            self.begin_task(batches)
            chosen = self.optimizer(lr) if optimizer is None else optimizer(self.task_parameters())
            steps, clock = math.ceil(epochs * len(batches)), time.perf_counter()
            self.fit(batches, chosen, steps, anneal)
            self.step_seconds = (time.perf_counter() - clock) / steps
            return self.end_task(batches, held_out)
        except Exception:
            self.load_state_dict(before)
            raise

    def fit(self, batches: Batches, optimizer: Optimizer, steps: int, anneal: bool) -> None:
        """The training loop."""
        peaks = [group["lr"] for group in optimizer.param_groups]
        train_unfrozen(self)
        for step, (x, y) in enumerate(batches.repeated(steps)):
            for group, peak in zip(optimizer.param_groups, peaks, strict=True):
                group["lr"] = peak * (1 + math.cos(math.pi * step / steps)) / 2 if anneal else peak
            optimizer.zero_grad()
            self.loss(x, y).backward()
            self.step(optimizer)
            torch.clear_autocast_cache()  # under the caller's autocast, it holds the old weights
        self.eval()

    def begin_task(self, data: Data | None = None) -> None:
        """Opens the next task. Make the optimiser afterwards. `data` is for the methods that ask for it."""
        self._check_closed()
        batches = self._batches(data)
        self._resize_heads(self.num_tasks + 1)
        self.zero_grad()
        try:
            self.prepare(batches)
        except Exception:
            self._resize_heads(self.num_tasks)  # or its state would not load
            raise
        self._new_head = [each.detach().clone() for each in self.heads[1:][-1:].parameters()]
        self.task_is_open = True

    def end_task(self, data: Data | None = None, validation: Data | None = None) -> int:
        """Secures what the open task learned from `data`, and returns its number."""
        if not self.task_is_open:
            raise ValueError("no task is open; call begin_task before end_task")
        pairs = zip(self.heads[-1:].parameters(), self._new_head, strict=False)
        unmoved = [now.equal(new.to(now)) for now, new in pairs if now.grad is not None and now.grad.any()]
        if unmoved and all(unmoved):
            raise ValueError("the task's head was never trained; make the optimiser after begin_task")
        self.zero_grad()
        with evaluating(self):
            self.consolidate(self._batches(data), self._batches(validation))
        self.num_tasks, self.task_is_open = self.num_tasks + 1, False
        return self.num_tasks - 1

    def forward(self, x: Tensor, task: int | None = None) -> Tensor:
        """Outputs `(batch, ...)` for the given task, else the open one. Only `needs_task` insists on one."""
        count = max(self.num_tasks + self.task_is_open, 1)
        if task is not None:
            if (task := check_integer("task", task, 0)) >= count:
                raise IndexError(f"task must be below {count}, the number of tasks; got {task}")
        elif self.task_is_open or count == 1:
            task = count - 1
        elif self.needs_task:
            raise ValueError(f"task must be given, from 0 to {count - 1}, since each has outputs of its own")
        return self.outputs(x, task)

    def accuracy(self, data: Data, task: int | None = None) -> float:
        """The share of `data` whose largest output is its target."""
        with evaluating(self):
            return accuracy(partial(self, task=task), self.batches(data))

    def batches(self, data: Data, size: int = _BATCH_SIZE) -> Batches:
        """The data on the model's device."""
        return Batches(data, size, self.device)

    def task_parameters(self) -> list[nn.Parameter]:
        """What the open task trains."""
        trained = nn.ModuleList([self.model, *self.heads[-1:]])
        return [each for each in trained.parameters() if each.requires_grad]

    def optimizer(self, lr: float) -> Optimizer:
        """The one that `learn` takes by default."""
        return torch.optim.Adam(self.task_parameters(), lr, fused=True)

    def prepare(self, data: Batches | None) -> None:
        """Called as a task opens, once it has its head."""

    def outputs(self, x: Tensor, task: int | None) -> Tensor:
        """`forward` of `(batch, ...)`, after its checks. `task` is None only if the method needs none."""
        features = self.model(x)
        return self.heads[task or 0](features) if self.heads else features

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        """A scalar, for inputs `(batch, ...)` and targets `(batch, ...)` of the open task."""
        return self.criterion(self(x), y)

    def step(self, optimizer: Optimizer) -> None:
        """Takes the place of `optimizer.step()`."""
        optimizer.step()

    def consolidate(self, data: Batches | None, validation: Batches | None) -> None:
        """Called in evaluation mode as a task ends, while it is still open."""

    def _check_closed(self) -> None:
        if self.task_is_open:
            raise ValueError("a task is still open; call end_task before the next")

    def _batches(self, data: Data | None, size: int = _BATCH_SIZE) -> Batches | None:
        return data if data is None or isinstance(data, Batches) else self.batches(data, size)

    def _resize_heads(self, count: int) -> None:
        del self.heads[max(count, 1) :]
        while 0 < len(self.heads) < count:
            self.heads.append(copy.deepcopy(self.heads[-1]))
            for module in self.heads[-1].modules():
                if hasattr(module, "reset_parameters"):
                    module.reset_parameters()  # type: ignore[operator]

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: torch.tensor(getattr(self, name)) for name in _COUNTERS})

    def make_room(self, state: Mapping[str, Tensor], prefix: str) -> None:
        """Takes on the number of tasks in a state that is about to be loaded."""
        if all(prefix + name in state for name in _COUNTERS):
            self.num_tasks = check_integer("num_tasks", state[prefix + "num_tasks"].item(), 0)
            self.task_is_open = bool(state[prefix + "task_is_open"])
            with torch.random.fork_rng(devices=[]):  # the new heads are about to be overwritten
                self._resize_heads(self.num_tasks + self.task_is_open)

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        *rest: Any,
    ) -> None:
        self.make_room(state, prefix)
        if prefix + "num_tasks" not in state:  # such as only some weights, which must not empty the memory
            state.update(self.memory.state_dict(prefix=prefix + "memory.") | state)
        missing += [prefix + name for name in _COUNTERS if state.pop(prefix + name, None) is None]
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *rest)

    def extra_repr(self) -> str:
        return f"num_tasks={self.num_tasks}"
