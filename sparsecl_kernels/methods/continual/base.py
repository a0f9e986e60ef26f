"""What the methods share that learn tasks in one network's weights: a few hooks, heads and statistics."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from ...runtime.checks import check_integer
from ...surgery.calling import evaluating
from ..batches import Batches, Data, Inputs, as_inputs
from ..interface import ContinualMethod, Criterion
from ..outputs import linear_layers, output_layer, resize_outputs_, saved_sizes, through, with_length
from ..samples import Samples, by_task, checked_tasks
from .memory import Memory

_COUNTERS = "num_tasks", "task_is_open"


class Continual(ContinualMethod):
    """Learns tasks one after another in `model`. By itself it is fine-tuning, which forgets.

    With `head`, `model` gives features, and each task reads them through a head of its own: the first
    through that one, and the later ones through copies that are drawn afresh. Of a model with named outputs,
    the `logits` are taken, or else the `pooler_output` or the `last_hidden_state`.

    Call `learn` for each task. Or, in your own loop: `begin_task`, a new optimiser on `task_parameters()`,
    `loss(x, y).backward()` and `step(optimizer)` for each batch, then `end_task`.

    A call that names a finished task runs in evaluation mode on the normalisation statistics that the task
    left. Set `statistics_by_task` to False before the first task to share them instead.

    A method overrides what it needs of `prepare`, `outputs`, `batch_loss`, `update` and `consolidate`, and
    puts what it learns beside the weights in `memory`.

    >>> method = sk.methods.Continual(nn.Linear(20, 16), head=nn.Linear(16, 4))
    >>> method.learn([(torch.randn(32, 20), torch.randint(4, (32,)))])
    0
    """

    statistics_by_task = True

    def __init__(
        self, model: nn.Module, head: nn.Module | None = None, *, criterion: Criterion = cross_entropy
    ) -> None:
        super().__init__(model, criterion)
        if not isinstance(head, nn.Module | None):
            raise TypeError(f"head must be a torch.nn.Module or None; got {type(head).__name__}")
        self.heads = nn.ModuleList([] if head is None else [head])
        if next(self.parameters(), None) is None:
            raise ValueError("model must have parameters to learn; got none")
        self.memory = Memory(self.device)
        self.num_tasks = 0
        self._new_head: list[Tensor] = []  # as `begin_task` drew it

    @property
    def needs_task(self) -> bool:
        return bool(self.heads)

    def begin_task(self, data: Data | None = None, *, num_classes: int | None = None) -> None:
        """Opens the next task. Make the optimiser afterwards. `data` is for the methods that ask for it.

        The task's head gets `num_classes` outputs, by default as many as the last. Without heads, count the
        classes of all tasks so far: the model's last linear layer grows to that many, and keeps its rows.
        """
        self._check_closed()
        batches, sizes = self._batches(data), self._sizes()
        self._resize_heads(self.num_tasks + 1)
        self.zero_grad()
        try:
            if num_classes is not None:
                self._fit_classes(check_integer("num_classes", num_classes, 1))
            self.prepare(batches)
        except Exception:
            self._resize_heads(self.num_tasks)  # or its state would not load
            self._restore_sizes(sizes)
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
        if self.statistics_by_task:
            self.memory.set_group(f"statistics.{self.num_tasks}", _statistics(self.model))
        self.num_tasks, self.task_is_open = self.num_tasks + 1, False
        return self.num_tasks - 1

    def forward(self, x: Any = None, task: int | Tensor | None = None, **named: Any) -> Tensor:
        """Outputs `(batch, ...)` for the given task, else the open one. Only `needs_task` insists on one.

        The inputs are a tensor, a mapping, or given by name. `task` may be a tensor `(batch,)`. Where those
        tasks differ in their number of classes, the missing outputs are minus infinity.
        """
        if (x is None) == (not named):
            raise TypeError(f"the inputs must be given either as x or by name; got {list(named) or 'none'}")
        x = as_inputs(named or x, self.model)
        if isinstance(task, Tensor) and task.dim():
            return self._forward_each(x, task)
        count = max(self.num_tasks + self.task_is_open, 1)
        if task is not None:
            if (task := check_integer("task", task, 0)) >= count:
                raise IndexError(f"task must be below {count}, the number of tasks; got {task}")
        elif self.task_is_open or count == 1:
            task = count - 1
        elif self.needs_task:
            raise ValueError(f"task must be given, from 0 to {count - 1}, since each has outputs of its own")
        return self.outputs(x, task)

    def _forward_each(self, x: Inputs, tasks: Tensor) -> Tensor:
        samples = x if isinstance(x, Samples) else Samples.of((x,), {})
        if not len(tasks := checked_tasks(tasks, samples)):
            return self.forward(x, 0)
        sizes = set(self._sizes())

        def call(task: int, part: Samples) -> Tensor:
            out = self.forward(part if samples is x else part.tensors[0], task)
            return with_length(out, max(sizes), -1, -torch.inf) if len(sizes) > 1 else out

        return by_task(call, tasks, samples)

    def task_parameters(self) -> list[nn.Parameter]:
        trained = nn.ModuleList([self.model, *self.heads[-1:]])
        return [each for each in trained.parameters() if each.requires_grad]

    def prepare(self, data: Batches | None) -> None:
        """Called as a task opens, once it has its head."""

    def outputs(self, x: Inputs, task: int | None) -> Tensor:
        """`forward` of `(batch, ...)`, after its checks. `task` is None only if the method needs none."""
        finished = task is not None and task < self.num_tasks and self.statistics_by_task
        if finished and (statistics := self.memory.group(f"statistics.{task}")):
            with evaluating(self.model):
                features = through(self.model, x, statistics)
        else:
            features = through(self.model, x)
        return self.heads[task or 0](features) if self.heads else features

    def consolidate(self, data: Batches | None, validation: Batches | None) -> None:
        """Called in evaluation mode as a task ends, while it is still open."""

    def _resize_heads(self, count: int) -> None:
        del self.heads[max(count, 1) :]
        while 0 < len(self.heads) < count:
            self.heads.append(copy.deepcopy(self.heads[-1]))
            for module in self.heads[-1].modules():
                if hasattr(module, "reset_parameters"):
                    module.reset_parameters()  # type: ignore[operator]

    def _fit_classes(self, count: int) -> None:
        layer = output_layer(self.heads[-1] if self.heads else self.model)
        if not self.heads and count > layer.out_features and self.needs_task and self.num_tasks:
            raise ValueError(
                f"num_classes is {count}, but {type(self).__name__} keeps earlier tasks' "
                f"{layer.out_features} outputs as they are; build it with a head"
            )
        resize_outputs_(layer, count if self.heads else max(count, layer.out_features))

    def _output_layers(self) -> list[Any]:
        """Each head's, or the model's."""
        return [layer for each in self.heads or [self.model] for layer in linear_layers(each)[-1:]]

    def _sizes(self) -> list[int]:
        return [layer.out_features for layer in self._output_layers()]

    def _restore_sizes(self, sizes: list[int]) -> None:
        for layer, size in zip(self._output_layers(), sizes, strict=False):
            resize_outputs_(layer, size, loaded=True)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: torch.tensor(getattr(self, name)) for name in _COUNTERS})
        destination[prefix + "num_outputs"] = torch.tensor(self._sizes(), dtype=torch.int64)

    def make_room(self, state: Mapping[str, Tensor], prefix: str) -> None:
        """Takes on the numbers of tasks and of classes in a state that is about to be loaded."""
        if all(prefix + name in state for name in _COUNTERS):
            self.num_tasks = check_integer("num_tasks", state[prefix + "num_tasks"].item(), 0)
            self.task_is_open = bool(state[prefix + "task_is_open"])
            with torch.random.fork_rng(devices=[]):  # the new weights are about to be overwritten
                self._resize_heads(self.num_tasks + self.task_is_open)
                self._restore_sizes(saved_sizes(state, prefix + "num_outputs", len(self._sizes())) or [])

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
        state.pop(prefix + "num_outputs", None)
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *rest)

    def extra_repr(self) -> str:
        return f"num_tasks={self.num_tasks}"


def _statistics(model: nn.Module) -> dict[str, Tensor]:
    return {
        name: buffer.clone()
        for name, buffer in model.named_buffers()
        if name.rpartition(".")[2] in ("running_mean", "running_var")
    }
