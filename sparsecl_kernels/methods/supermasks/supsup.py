"""Supermasks in Superposition (Wortsman et al., 2020): one frozen network, and a mask a task."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from ...formats.mask_stack import MaskStack
from ...interop.wrappers import broadcast_state, process_groups
from ...nn.parts import check_entries, mode_of
from ...nn.patterned import PatternedLayer
from ...nn.supermask import SupermaskLayer
from ...ops.fingerprint import CANARY, is_only
from ...runtime.checks import check_integer
from ...runtime.precision import sparing
from ...surgery.calling import evaluating, turn_at
from ..batches import Data, Inputs
from ..interface import ContinualMethod, Criterion
from ..outputs import linear_layers, output_layer, resize_outputs_, saved_sizes, with_length
from ..samples import Samples, by_task, checked_tasks, logits_of
from .signature import Signature
from .task_bank import TaskBank, Tensors
from .task_inference import Search, check_search
from .task_model import TaskModel, structure_of

_NEVER = -1e4  # the bias of a class that a task does not have. Minus infinity would spoil the entropy.


class SupSup(ContinualMethod):
    """Learns tasks one after another, forgets none, and finds the task of an input by itself.

    `model` is built of supermask layers, and its outputs past `num_classes` are superfluous: they are never a
    label, and make inference much surer. Its other trainable parameters, and its normalisation statistics,
    are kept by task. Call `learn` for each task, as with any continual method, or train on the cross-entropy
    over all outputs between `begin_task` and `end_task`. Between tasks it holds no scores and no gradients: a
    finished task's masks are one bit a weight.

    `mode`, `objective` and `gamma` are the defaults of `infer_task`, and `transfer` that of `begin_task`.

    >>> supsup = sk.methods.SupSup(sk.nn.SupermaskLinear(20, 10), num_classes=4)
    >>> supsup.learn([(torch.randn(32, 20), torch.randint(4, (32,)))])
    0
    """

    def __init__(
        self,
        model: nn.Module,
        num_classes: int,
        *,
        mode: str = "auto",
        objective: str | None = None,
        gamma: float = 0.25,
        transfer: bool = False,
        criterion: Criterion = cross_entropy,
    ) -> None:
        super().__init__(model, criterion)
        check_search(mode, objective, gamma)
        self.num_classes, self.transfer = check_integer("num_classes", num_classes, 1), transfer
        self.mode, self.objective, self.gamma = mode, objective, gamma
        self._signature = Signature.of(model)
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
        self._bank, self._network = TaskBank(masks, {}), TaskModel(model, self._layers, {})
        self.register_load_state_dict_post_hook(_rest_after_loading)
        self._initial: Tensors = {}  # the values from which each task starts, of those that are kept by task

    @property
    def num_tasks(self) -> int:  # type: ignore[override]
        """The number that have been ended."""
        return len(self._bank)

    @property
    def _heeds_task_numbers(self) -> bool:
        return True

    def _start_training(self) -> None:
        """Frozen norms too, since their statistics are kept by task."""
        self.train()

    def _logits(self, x: Inputs, task: int | Tensor | None) -> Tensor:
        inputs, named = x.arguments() if isinstance(x, Samples) else ((x,), {})
        return logits_of(self(*inputs, task=task, **named))

    @torch.no_grad()
    def begin_task(
        self, data: Data | None = None, *, num_classes: int | None = None, transfer: bool | None = None
    ) -> None:
        """Draws fresh scores, and resets whatever else is kept by task. Make the optimiser afterwards.

        With `transfer`, the mask starts from the mean of the earlier ones, and the rest from the last task's.
        A task may have more classes, `num_classes`, than any before it. It then takes superfluous outputs, or
        else a dense last layer grows. `data` is not read.
        """
        if self.task_is_open:
            raise ValueError("a task is still open; call end_task, or abandon_task, before begin_task")
        self._check_not_frozen()
        transfer = (self.transfer if transfer is None else transfer) and self.num_tasks > 0
        self._tracked()
        if num_classes is not None and check_integer("num_classes", num_classes, 1) > self.num_classes:
            self._grow(int(num_classes))
        self._start_from(self._latest() if transfer else self._initial)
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

    def _latest(self) -> Tensors:
        """The last task's tensors, but with a fresh start for the classes that it did not have."""
        latest = self._bank.task(-1)
        for name, each in self.model.named_parameters():
            if name in self._bank and each is getattr(output_layer(self.model), "bias", None):
                latest[name] = latest[name].where(latest[name] != _NEVER, self._initial[name])
        return latest

    def _grow(self, count: int) -> None:
        """Earlier tasks never give the new outputs."""
        layer = output_layer(self.model)
        if count > layer.out_features:
            names: dict[Any, str] = {
                each: name for name, each in self.model.named_parameters() if name in self._bank
            }
            if not isinstance(layer, nn.Linear) or layer.bias not in names or layer.weight not in names:
                raise ValueError(
                    f"num_classes must be at most {layer.out_features}, the model's outputs, unless its last "
                    f"layer is a trainable torch.nn.Linear with a bias; got {count}"
                )
            self._start_from(self._initial)
            stacked = self._bank.stacked()
            resize_outputs_(layer, count)
            for parameter, fill in (layer.weight, 0), (layer.bias, _NEVER):
                self._initial[name := names[parameter]] = parameter.detach().clone()
                self._bank.replace(name, with_length(stacked[name], count, 1, fill))
        self.num_classes = count

    def end_task(self, data: Data | None = None, validation: Data | None = None) -> int:
        """Packs the open task's masks, and returns its number, from 0. The data are not read."""
        if not self.task_is_open:
            raise ValueError("no task is open; call begin_task before end_task")
        self._bank.append(self.task_state())
        self._close()
        return self.num_tasks - 1

    @torch.no_grad()
    def abandon_task(self) -> None:
        """Closes the open task and keeps nothing of it, not even in the model's scores and statistics."""
        self._start_from(self._initial)
        for layer in self._layers.values():
            layer.reset_scores(torch.ones_like(layer.weight_orig))
        self._close()

    def _close(self) -> None:
        self.task_is_open = False
        self.model.zero_grad()
        for layer in self._layers.values():
            layer._release_scores()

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
        if not self.task_is_open:
            self._close()
        return self.num_tasks - 1

    def export(self, task: int) -> nn.Module:
        """A finished task as a plain model in evaluation mode, with dense layers and tensors of its own."""
        if (number := self._finished(check_integer("task", task, -(2**63)))) is None:
            raise ValueError(f"task {task} is still open; call end_task before export")
        self._check_not_frozen()
        with turn_at(self.model), mode_of(self):
            return self._network.export(self._bank.task(number)).eval()

    def forward(self, *inputs: Any, task: int | Tensor | None = None, **named: Any) -> Any:
        """The model's own call under the given task, else the open one, else the one that is inferred.

        `task` may be a tensor `(samples,)`, and the inputs and outputs must then have the samples first.
        Around a model of one input, it may come second. Finished tasks always run in evaluation mode.
        """
        if len(inputs) != 1:
            inputs, task = self._signature.sorted_out(inputs, named, task)
        if isinstance(task, Tensor) and task.dim():
            return self._forward_each(Samples.of(inputs, named), task)
        if task is None and not self.task_is_open:
            task = self._best(inputs, named, None, None, None)
        return self._under(self._finished(task), inputs, named)

    def infer_task(
        self,
        *inputs: Any,
        mode: str | None = None,
        objective: str | None = None,
        gamma: float | None = None,
        **named: Any,
    ) -> int:
        """The finished task that a batch of the model's inputs, `(samples, ...)`, most likely comes from.

        "exact" runs every mask on the batch. "one-shot" takes one gradient through the superposition of all;
        "binary" and "gamma" repeat that on the best half, or share `gamma`. "auto" is exact, but with many
        tasks and samples drops the least likely tasks as it goes through the batch. `objective` is "H", the
        entropy, or "G", the weight of the superfluous outputs. By default it is G, but H where there are
        none, or the exact modes have 8 samples or more.
        """
        return self._best(inputs, named, mode, objective, gamma)

    def infer_tasks(
        self,
        *inputs: Any,
        mode: str | None = None,
        objective: str | None = None,
        gamma: float | None = None,
        **named: Any,
    ) -> Tensor:
        """`infer_task` for each sample of a batch that mixes tasks: int64 `(samples,)`."""
        search, x, mode, gamma = self._search(inputs, named, mode, objective, gamma)
        with evaluating(self.model):
            return search.best_for_each(self._bank, x, mode, gamma)

    def _best(self, inputs: tuple[Any, ...], named: dict[str, Any], *options: Any) -> int:
        search, x, mode, gamma = self._search(inputs, named, *options)
        if not len(x):
            raise ValueError(f"x must hold at least one sample; got shape {tuple(x.tensors[0].shape)}")
        with evaluating(self.model):
            return search.best(self._bank, x, mode, gamma)

    def _search(
        self,
        inputs: tuple[Any, ...],
        named: dict[str, Any],
        mode: str | None,
        objective: str | None,
        gamma: float | None,
    ) -> tuple[Search, Samples, str, float]:
        mode, objective = mode or self.mode, objective or self.objective
        gamma = self.gamma if gamma is None else gamma
        check_search(mode, objective, gamma)
        self._check_not_frozen()
        x = Samples.of(self._signature.sorted_out(inputs, named, 0)[0], named)
        if (first := x.tensors[0]).dim() < 1 + first.is_floating_point():
            raise ValueError(
                f"x must be a batch, as x[None] makes of one sample; got shape {tuple(first.shape)}"
            )
        if not self.num_tasks:
            raise ValueError("there is no finished task to infer; call begin_task, train, then end_task")
        return Search(self._network, self.num_classes, objective), x, mode, gamma

    def _check_not_frozen(self) -> None:
        if any(layer.frozen for layer in self._layers.values()):
            raise ValueError("a layer was frozen after it was wrapped; SupSup packs its masks by itself")

    def _finished(self, task: Any) -> int | None:
        """The task's number, or None for the open task."""
        if task is None:
            return None
        number, ended = check_integer("task", task, -(2**63)), len(self._bank)
        count = ended + self.task_is_open
        if not 0 <= number < count:
            raise IndexError(f"task must be at least 0 and below {count}, the number of tasks; got {number}")
        return number if number < ended else None

    def _under(self, number: int | None, inputs: tuple[Any, ...], named: dict[str, Any]) -> Any:
        network = self._network
        if number is None:
            with turn_at(network.model):
                return network.model(*inputs, **named)
        with evaluating(network.model):
            return network.call(self._bank.task(number), inputs, named)

    def _forward_each(self, x: Samples, tasks: Tensor) -> Any:
        if not len(tasks := checked_tasks(tasks, x)):
            return self._under(self._finished(0), *x.arguments())
        if None in [
            self._finished(int(each)) for each in tasks.aminmax()
        ]:  # some samples are the open task's
            return by_task(lambda task, part: self._under(self._finished(task), *part.arguments()), tasks, x)
        with evaluating(self.model):
            return self._network.call_each(self._bank, tasks, x)

    def _start_from(self, values: Tensors) -> None:
        for prefix, layer in self._network.patterned.items():
            layer._adopt_structure(
                layer._checked_structure(structure_of(layer, prefix, values)), layer._device
            )
        for name, tensor in (*self.model.named_parameters(), *self.model.named_buffers()):
            if name in self._bank:
                tensor.copy_(values[name])

    def _patterned(self) -> dict[str, PatternedLayer]:
        return {
            f"{name}.".lstrip("."): module
            for name, module in self.model.named_modules()
            if isinstance(module, PatternedLayer) and not isinstance(module, SupermaskLayer)
        }

    def _live(self) -> Tensors:
        """The model's saved tensors outside its supermask layers, each under its first name."""
        saved = {id(tensor) for tensor in self.model.state_dict(keep_vars=True).values()}
        for module in self.model.modules():
            if isinstance(module, SupermaskLayer):
                saved -= {id(tensor) for tensor in (*module.parameters(), *module.buffers())}
        named = [*self.model.named_parameters(), *self.model.named_buffers()]
        live = {name: tensor for name, tensor in named if id(tensor) in saved}
        for prefix, layer in self._patterned().items():
            live.pop(prefix + "fingerprint", None)
            live |= {prefix + name: tensor for name, tensor in layer._structure.items()}
        return live

    def _tracked(self) -> Tensors:
        """`_live`, once every tensor that training can now change is kept by task."""
        live = self._live()
        shared = {
            prefix + name
            for prefix, layer in self._patterned().items()
            if not any(each.requires_grad for each in layer.parameters())
            for name in layer._structure
        }
        for name, tensor in live.items():
            changes = tensor.requires_grad if isinstance(tensor, nn.Parameter) else name not in shared
            if changes and name not in self._bank:
                self._initial[name] = tensor.detach().clone()
                self._bank.share(name, tensor)
        self._find_patterns()
        return live

    def _find_patterns(self) -> None:
        kept = {
            prefix: layer
            for prefix, layer in self._patterned().items()
            if any(prefix + name in self._bank for name in layer._structure)
        }
        self._network = TaskModel(self.model, self._layers, kept)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._bank = self._bank.applying(fn)
        self._initial = {name: sparing(fn)(tensor) for name, tensor in self._initial.items()}
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[prefix + "task_is_open"] = torch.tensor(self.task_is_open)
        sizes = [layer.out_features for layer in linear_layers(self.model)[-1:]]
        destination[prefix + "sizes"] = torch.tensor([self.num_classes, *sizes])
        destination[prefix + "canary"] = torch.tensor(CANARY)
        destination[prefix + "fingerprint"] = self._bank.fingerprint()
        for name, stacked in self._bank.stacked().items():  # copies leave a stack's reserved room behind
            destination[f"{prefix}tasks.{name}"] = stacked.clone()
        destination.update({f"{prefix}initial.{name}": tensor for name, tensor in self._initial.items()})

    def make_room(self, state: Mapping[str, Tensor], prefix: str) -> None:
        """Takes on the numbers of classes and of outputs in a state that is about to be loaded."""
        layers = linear_layers(self.model)[-1:]
        if sizes := saved_sizes(state, prefix + "sizes", 1 + len(layers)):
            classes, *outputs = sizes
            with torch.random.fork_rng(devices=[]):  # the new weights are about to be overwritten
                for layer, count in zip(layers, outputs, strict=True):
                    resize_outputs_(layer, count, loaded=True)
            self.num_classes = classes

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
        self.make_room(state, prefix)
        state.pop(prefix + "sizes", None)
        tasks, initial = (_take(state, prefix + group) for group in ("tasks.", "initial."))
        canary, mixture = (state.pop(prefix + name, None) for name in ("canary", "fingerprint"))
        if canary is not None and mixture is not None and not canary.is_meta and canary.tolist() != CANARY:
            if not is_only(mixture, self._bank.fingerprint().to(mixture.device)):
                raise ValueError("the saved tasks' masks were averaged or cast, and are not this model's")
            for saved, own in (tasks, self._bank.stacked()), (initial, self._initial):
                saved |= {name: each for name, each in own.items() if not each.is_floating_point()}
        is_open = state.pop(prefix + "task_is_open", None)
        if is_open is None:
            missing.append(prefix + "task_is_open")
        if is_open is not None or tasks:
            self._take_tasks(tasks, initial, metadata.get("assign_to_params_buffers", False))
            self._find_patterns()
            self.task_is_open = bool(is_open)
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *rest)

    def _take_tasks(self, tasks: Tensors, initial: Tensors, assign: bool) -> None:
        live = self._live()
        for saved in tasks, initial:  # format 1 called a masked layer's parameter `weight`
            saved.update(
                {
                    f"{name}_orig": saved.pop(name)
                    for name in list(saved)
                    if f"{name}_orig" in live and name not in live
                }
            )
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


def _rest_after_loading(supsup: SupSup, unmatched: Any) -> None:
    """Format 1 saved the scores of finished tasks."""
    if supsup.num_tasks and not (supsup.task_is_open or unmatched.missing_keys):
        supsup._close()


def _take(state: dict[str, Any], prefix: str) -> Tensors:
    return {key[len(prefix) :]: state.pop(key) for key in list(state) if key.startswith(prefix)}
