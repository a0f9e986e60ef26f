"""Supermasks in Superposition (Wortsman et al., 2020): one frozen network, and a mask a task."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...formats.mask_stack import MaskStack
from ...interop.wrappers import broadcast_state, process_groups
from ...nn.parts import check_entries
from ...nn.supermask import SupermaskLayer
from ...ops.fingerprint import CANARY, is_only
from ...runtime.checks import check_choice, check_integer, check_module, check_real, check_tensor, moved
from ...surgery.calling import call_with, evaluating, turn_at
from .task_bank import TaskBank, Tensors
from .task_inference import MODES, OBJECTIVES, Search


class SupSup(nn.Module):
    """Learns tasks one after another, forgets none, and finds the task of an input by itself.

    `model` is built of supermask layers, and its outputs past `num_classes` are superfluous: they are never a
    label, and make inference much surer. Its other trainable parameters, and its normalisation statistics,
    are kept by task. Train on the cross-entropy over all outputs, between `begin_task` and `end_task`.

    `mode`, `objective` and `gamma` are the defaults of `infer_task`.
    """

    def __init__(
        self,
        model: nn.Module,
        num_classes: int,
        *,
        mode: str = "auto",
        objective: str | None = None,
        gamma: float = 0.25,
    ) -> None:
        super().__init__()
        check_module("model", model)
        _check_search(mode, objective, gamma)
        self.model, self.num_classes = model, check_integer("num_classes", num_classes, 1)
        self.mode, self.objective, self.gamma = mode, objective, gamma
        self.task_is_open = False
        self._layers = {
            f"{name}.mask_words".lstrip("."): module
            for name, module in model.named_modules()
            if isinstance(module, SupermaskLayer) and not module.frozen
        }
        if not self._layers:
            raise ValueError("model must have a SupermaskLinear or SupermaskConv2d that is not frozen")
        masks = {
            name: MaskStack.empty(each.weight_shape, each.weight_orig.device)
            for name, each in self._layers.items()
        }
        self._bank = TaskBank(masks, {})
        self._initial: Tensors = {}  # the values from which each task starts, of those that are kept by task

    @property
    def num_tasks(self) -> int:
        """The number that have been ended."""
        return len(self._bank)

    @torch.no_grad()
    def begin_task(self, *, transfer: bool = False) -> None:
        """Draws fresh scores, and resets whatever else is kept by task. Make the optimiser afterwards.

        With `transfer`, the mask starts from the mean of the earlier ones, and the rest from the last task's.
        """
        if self.task_is_open:
            raise ValueError("a task is still open; call end_task, or abandon_task, before begin_task")
        self._check_not_frozen()
        transfer = transfer and self.num_tasks > 0
        self._tracked()
        self._start_from(self._bank.task(-1) if transfer else self._initial)
        for name, layer in self._layers.items():
            shares = None
            if transfer:  # the noise only breaks ties
                shares = self._bank.mean_mask(name)
                shares = shares + (torch.rand_like(shares) - 0.5) / (2 * self.num_tasks)
            layer.reset_scores(shares)
            if (group := process_groups.get(self)) is not None:  # DDP sends parameters only as it wraps
                dist.broadcast(layer.scores.detach(), dist.get_global_rank(group, 0), group)
        self.model.zero_grad()
        self.task_is_open = True

    def end_task(self) -> int:
        """Packs the open task's masks, and returns its number, from 0."""
        if not self.task_is_open:
            raise ValueError("no task is open; call begin_task before end_task")
        self._bank.append(self.task_state())
        self.task_is_open = False
        return self.num_tasks - 1

    @torch.no_grad()
    def abandon_task(self) -> None:
        """Closes the open task and keeps nothing of it, not even in the model's scores and statistics."""
        self._start_from(self._initial)
        for layer in self._layers.values():
            layer.scores.zero_()
        self.task_is_open = False

    def task_state(self, task: int | None = None) -> Tensors:
        """Copies of all that makes a task, by default the open one: for `add_task` here or elsewhere."""
        if (number := self._finished(task)) is not None:
            return {name: tensor.clone() for name, tensor in self._bank.task(number).items()}
        if not self.task_is_open:
            raise ValueError("task must be given when none is open")
        live = self._tracked()
        masks = {name: layer.mask.words for name, layer in self._layers.items()}
        return masks | {name: live[name].detach().clone() for name in self._bank.names}

    def add_task(self, state: Mapping[str, Tensor]) -> int:
        """Appends a `task_state` that was learned on the same weights, and returns its number."""
        if not isinstance(state, Mapping):
            raise TypeError(f"state must be what task_state returns; got {type(state).__name__}")
        self._tracked()
        self._bank.append(state)
        return self.num_tasks - 1

    def forward(self, x: Tensor, task: int | Tensor | None = None) -> Tensor:
        """Outputs `(samples, ...)` under the given task, else the open one, else the one inferred from `x`.

        `task` may be a tensor with a task for each sample. Finished tasks always run in evaluation mode.
        """
        if isinstance(task, Tensor) and task.dim():
            return self._forward_each(x, task)
        if task is None and not self.task_is_open:
            task = self.infer_task(x)
        if (number := self._finished(task)) is None:
            with turn_at(self.model):
                return self.model(x)
        with evaluating(self.model):
            return call_with(self.model, self._bank.task(number), x)

    def infer_task(
        self, x: Tensor, *, mode: str | None = None, objective: str | None = None, gamma: float | None = None
    ) -> int:
        """The finished task that a batch `(samples, ...)` most likely comes from.

        "exact" runs every mask on the batch. "one-shot" takes one gradient through the superposition of all;
        "binary" and "gamma" repeat that on the best half, or share `gamma`. "auto" is exact, but with many
        tasks and samples drops the least likely tasks as it goes through the batch. `objective` is "H", the
        entropy, or "G", the weight of the superfluous outputs. By default it is G, but H where there are
        none, or the exact modes have 8 samples or more.
        """
        search, mode, gamma = self._search(x, mode, objective, gamma)
        if not len(x):
            raise ValueError(f"x must hold at least one sample; got shape {tuple(x.shape)}")
        with evaluating(self.model):
            return search.best(self._bank, x, mode, gamma)

    def infer_tasks(
        self, x: Tensor, *, mode: str | None = None, objective: str | None = None, gamma: float | None = None
    ) -> Tensor:
        """`infer_task` for each sample of a batch that mixes tasks: int64 `(samples,)`."""
        search, mode, gamma = self._search(x, mode, objective, gamma)
        with evaluating(self.model):
            return search.best_for_each(self._bank, x, mode, gamma)

    def _search(
        self, x: Tensor, mode: str | None, objective: str | None, gamma: float | None
    ) -> tuple[Search, str, float]:
        mode, objective = mode or self.mode, objective or self.objective
        gamma = self.gamma if gamma is None else gamma
        _check_search(mode, objective, gamma)
        self._check_not_frozen()
        check_tensor("x", x)
        if x.dim() < 1 + x.is_floating_point():
            raise ValueError(f"x must be a batch, as x[None] makes of one sample; got shape {tuple(x.shape)}")
        if not self.num_tasks:
            raise ValueError("there is no finished task to infer; call begin_task, train, then end_task")
        return Search(self.model, self._layers, self.num_classes, objective), mode, gamma

    def _check_not_frozen(self) -> None:
        if any(layer.frozen for layer in self._layers.values()):
            raise ValueError("a layer was frozen after it was wrapped; SupSup packs its masks by itself")

    def _finished(self, task: Any) -> int | None:
        """The task's number, or None for the open task."""
        if task is None:
            return None
        number, count = check_integer("task", task, -(2**63)), self.num_tasks + self.task_is_open
        if not 0 <= number < count:
            raise IndexError(f"task must be at least 0 and below {count}, the number of tasks; got {number}")
        return number if number < self.num_tasks else None

    def _forward_each(self, x: Tensor, tasks: Tensor) -> Tensor:
        check_tensor("x", x)
        check_tensor("task", tasks)
        if tasks.is_floating_point() or tasks.is_complex():
            raise TypeError(f"task must hold integers; got {tasks.dtype}")
        if tasks.shape != x.shape[:1]:
            raise ValueError(
                f"task must have shape {tuple(x.shape[:1])}, one a sample; got {tuple(tasks.shape)}"
            )
        if not len(x):
            return self(x, 0)
        order = moved("task", tasks.argsort(stable=True), x.device)
        numbers, counts = (each.tolist() for each in tasks.unique(return_counts=True))
        parts = zip(x[order].split(counts), numbers, strict=True)
        return torch.cat([self(part, number) for part, number in parts])[order.argsort()]

    def _start_from(self, values: Tensors) -> None:
        live = self._live()
        for name in self._bank.names:
            live[name].copy_(values[name])

    def _live(self) -> Tensors:
        """The model's saved tensors outside its supermask layers, each under its first name."""
        saved = {id(tensor) for tensor in self.model.state_dict(keep_vars=True).values()}
        for module in self.model.modules():
            if isinstance(module, SupermaskLayer):
                saved -= {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
        named = *self.model.named_parameters(), *self.model.named_buffers()
        return {name: tensor for name, tensor in named if id(tensor) in saved}

    def _tracked(self) -> Tensors:
        """`_live`, once every tensor that training can now change is kept by task."""
        live = self._live()
        for name, tensor in live.items():
            if name not in self._bank and (tensor.requires_grad or not isinstance(tensor, nn.Parameter)):
                self._initial[name] = tensor.detach().clone()
                self._bank.share(name, tensor)
        return live

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._bank = self._bank.applying(fn)
        self._initial = {name: fn(tensor) for name, tensor in self._initial.items()}
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[prefix + "task_is_open"] = torch.tensor(self.task_is_open)
        destination[prefix + "canary"] = torch.tensor(CANARY)
        destination[prefix + "fingerprint"] = self._bank.fingerprint()
        for name, stacked in self._bank.stacked().items():  # copies leave a stack's reserved room behind
            destination[f"{prefix}tasks.{name}"] = stacked.clone()
        destination.update({f"{prefix}initial.{name}": tensor for name, tensor in self._initial.items()})

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        *rest: Any,
    ) -> None:
        check_entries(state, prefix, metadata, next(iter(self._layers.values()))._like)
        tasks, initial = (_take(state, prefix + group) for group in ("tasks.", "initial."))
        canary, mixture = (state.pop(prefix + name, None) for name in ("canary", "fingerprint"))
        if canary is not None and mixture is not None and not canary.is_meta and canary.tolist() != CANARY:
            if not is_only(mixture, self._bank.fingerprint().to(mixture.device)):
                raise ValueError("the saved tasks' masks were averaged or cast, and are not this model's")
            tasks |= {name: stack.words for name, stack in self._bank.masks.items()}
        is_open = state.pop(prefix + "task_is_open", None)
        if is_open is None:
            missing.append(prefix + "task_is_open")
        if is_open is not None or tasks:
            self._take_tasks(tasks, initial, metadata.get("assign_to_params_buffers", False))
            self.task_is_open = bool(is_open)
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *rest)

    def _take_tasks(self, tasks: Tensors, initial: Tensors, assign: bool) -> None:
        live = self._live()
        if tasks.keys() != {*self._layers, *initial} or not initial.keys() <= live.keys():
            raise ValueError(f"the saved tasks hold {sorted(tasks)}, which do not fit this model")

        def copy(saved: Tensor, like: Tensor, **options: Any) -> Tensor:
            return saved.clone() if assign else saved.to(like.device, copy=True, **options)

        masks = {
            name: MaskStack(copy(tasks[name], each.weight_orig), each.weight_shape)
            for name, each in self._layers.items()
        }
        counts = {len(stack) for stack in masks.values()}
        for name, value in initial.items():
            if value.shape != live[name].shape or tasks[name].shape != (max(counts), *value.shape):
                raise ValueError(f"the saved tasks' {name} has the wrong shape, {tuple(tasks[name].shape)}")
        if len(counts) > 1:
            raise ValueError(f"the saved layers must have one number of tasks; got {sorted(counts)}")
        self._initial = {name: copy(initial[name], live[name], dtype=live[name].dtype) for name in initial}
        self._bank = TaskBank(
            masks, {name: copy(tasks[name], live[name], dtype=live[name].dtype) for name in initial}
        )

    def _share_state(self, group: Any) -> None:
        """DDP itself sends only parameters and buffers, and finished tasks are neither."""
        broadcast_state(self, group)

    def extra_repr(self) -> str:
        return f"num_classes={self.num_classes}, num_tasks={self.num_tasks}"


def _take(state: dict[str, Any], prefix: str) -> Tensors:
    return {key[len(prefix) :]: state.pop(key) for key in list(state) if key.startswith(prefix)}


def _check_search(mode: str, objective: str | None, gamma: float) -> None:
    check_choice("mode", mode, MODES)
    if objective is not None:
        check_choice("objective", objective, OBJECTIVES)
    if not 0 < check_real("gamma", gamma) < 1:
        raise ValueError(f"gamma must be strictly between 0 and 1; got {gamma}")
